# The Python package's one extension. It uses only yoke's planning headers.
cmake_minimum_required(VERSION 3.18)
project(yoke_python LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_plan plan.cpp)
target_include_directories(_plan PRIVATE ../include)
target_compile_features(_plan PRIVATE cxx_std_20)
install(TARGETS _plan LIBRARY DESTINATION yoke)
