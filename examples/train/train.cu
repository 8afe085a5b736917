// Data-parallel training on one machine. See --help.
#include "trial.hpp"

#include <iostream>

int main(int argc, char** argv) try {
  const flags given = read_flags(argc, argv);
  if (given.has("--help")) {
    std::cout << usage;
    return 0;
  }
  if (given.has("--save")) check_writable(given.text("--save"));
  auto pool = make_pool(given, given.text("--devices"));
  const task job(given);
  if (may_choose_devices(given, job)) keep_fastest_devices(pool, given, job, std::cout);
  train(pool, pool, job, given, std::cout);
} catch (const std::exception& problem) {
  std::cerr << "train: " << problem.what() << '\n';
  return 1;
}
