#include <yoke/plan.hpp>

#include <iostream>

int main() {
  std::cout << yoke::plan(yoke::equal_split{}, std::vector<yoke::device_info>(2), {9}) << '\n';
}
