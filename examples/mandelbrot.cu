// Pixels of the Mandelbrot set cost from one step to hundreds, so no split made in advance is
// right. With `dynamic`, rows go to whichever device is free.
#include <yoke/yoke.hpp>

#include <iostream>

int main() {
  constexpr std::size_t width = 624, height = 384, shrink = 8;
  constexpr int most_steps = 255;
  const auto steps_to_escape = [] __host__ __device__(std::size_t pixel) {
    const std::size_t row = pixel / width, column = pixel % width;
    const float re = 3.0F * static_cast<float>(column) / width - 2.2F,
                im = 2.4F * static_cast<float>(row) / height - 1.2F;
    int steps = 0;
    for (float x = 0, y = 0; steps < most_steps && x * x + y * y < 4; ++steps) {
      const float next = x * x - y * y + re;
      y = 2 * x * y + im;
      x = next;
    }
    return static_cast<unsigned char>(steps);
  };

  yoke::device_pool pool;
  std::vector<unsigned char> image(width * height);
  const yoke::indices pixels(
      {.items = image.size(), .grain = width, .dynamic = true, .name = "mandelbrot"});
  yoke::transform(pool, pixels, image, steps_to_escape);

  for (std::size_t row = 0; row < height; row += 2 * shrink) {
    for (std::size_t column = 0; column < width; column += shrink) {
      const int steps = image[row * width + column];
      std::cout << (steps == most_steps ? '@' : " .:-=+*"[std::min(steps / 3, 6)]);
    }
    std::cout << '\n';
  }
  std::cout << pool.report();
}
