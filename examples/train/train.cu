// Data-parallel training on one machine. See --help.
#include "program.hpp"

#include <iostream>

int main(int argc, char** argv) try {
  const flags given = read_flags(argc, argv);
  if (given.has("--help")) {
    std::cout << usage;
    return 0;
  }
  auto pool = make_pool(given);
  train(pool, pool, given, std::cout);
} catch (const std::exception& problem) {
  std::cerr << "train: " << problem.what() << '\n';
  return 1;
}
