find_package(benchmark REQUIRED)

if(host IN_LIST YOKE_BACKENDS)
  yoke_program(bench host SOURCES host.cpp LIBRARIES benchmark::benchmark_main)
endif()

if(cuda IN_LIST YOKE_BACKENDS)
  yoke_unit(units split cuda split.cu)
  yoke_unit(units algorithms cuda algorithms.cu)
  yoke_unit(units rows cuda rows.cu)
  if(TARGET yoke::nccl)
    yoke_unit(units collectives cuda collectives.cu)
    yoke_unit(units steps cuda steps.cu)
  endif()
  yoke_program(bench cuda UNITS ${units}
    LIBRARIES benchmark::benchmark_main $<TARGET_NAME_IF_EXISTS:yoke::nccl>)
  if(TARGET yoke::mpi)
    yoke_program(bench_cluster cuda SOURCES cluster.cu LIBRARIES benchmark::benchmark yoke::mpi)
  endif()
endif()

if(mixed IN_LIST YOKE_BACKENDS)
  yoke_program(bench mixed SOURCES mixed.cu LIBRARIES benchmark::benchmark_main)
endif()
