// Labelled images: read from MNIST-format IDX files, or generated.
#pragma once

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

struct dataset {
  std::size_t features = 0;
  std::vector<std::uint8_t> pixels, labels;

  [[nodiscard]] std::size_t size() const { return labels.size(); }

  /// Files are often sorted by class, which small batches learn badly from.
  void shuffle() {
    std::mt19937_64 random(1); // NOLINT(cert-msc51-cpp): every run and rank must agree.
    for (std::size_t i = size(); i > 1; --i) {
      const std::size_t other = random() % i;
      std::swap(labels[i - 1], labels[other]);
      if (other != i - 1) std::swap_ranges(row(other), row(other + 1), row(i - 1));
    }
  }

  void keep(std::size_t most) {
    labels.resize(std::min(most, size()));
    pixels.resize(size() * features);
  }

private:
  std::uint8_t* row(std::size_t i) { return pixels.data() + i * features; }
};

/// Reads an IDX file of unsigned bytes. zlib passes a file that is not gzipped through as it is.
class idx_file {
public:
  std::size_t items = 0, item_bytes = 1;
  std::vector<std::uint8_t> data;

  idx_file(const std::filesystem::path& path, unsigned dimensions)
      : name_(path.string()), file_(gzopen(name_.c_str(), "rb"), gzclose) {
    constexpr std::size_t limit = std::size_t{1} << 32, step = 1 << 20;
    if (!file_) refuse("cannot be opened");
    if (number() != 0x800 + dimensions)
      refuse(std::string("is not an IDX file of ") + (dimensions == 1 ? "labels" : "images"));
    items = number();
    for (unsigned d = 1; d < dimensions; ++d)
      item_bytes *= number();
    if (items == 0 || item_bytes == 0) refuse("is empty");
    if (item_bytes > step || items * item_bytes > limit)
      refuse("is past the limits of 1 MiB an image and 4 GiB a file");
    for (std::size_t at = 0; at < items * item_bytes;
         at += step) { // A wrong header allocates nothing.
      data.resize(std::min(at + step, items * item_bytes));
      read(&data[at], data.size() - at);
    }
    std::uint8_t extra = 0;
    if (gzread(file_.get(), &extra, 1) > 0) refuse("is longer than its header says");
    if (int code = Z_OK; gzerror(file_.get(), &code), code != Z_OK)
      refuse("is truncated or damaged");
  }

private:
  std::string name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;

  [[noreturn]] void refuse(const std::string& problem) const {
    throw std::runtime_error(name_ + " " + problem + ".");
  }

  void read(std::uint8_t* to, std::size_t bytes) {
    if (gzfread(to, 1, bytes, file_.get()) != bytes) refuse("is truncated or damaged");
  }

  std::size_t number() {
    std::array<std::uint8_t, 4> b{};
    read(b.data(), b.size());
    return std::size_t{b[0]} << 24 | std::size_t{b[1]} << 16 | std::size_t{b[2]} << 8 | b[3];
  }
};

/// Copies of these files differ in letter case, in a dot before `idx`, and in `.gz`.
inline std::filesystem::path find_file(const std::filesystem::path& folder,
                                       const std::string& name) {
  if (!std::filesystem::is_directory(folder))
    throw std::runtime_error("\"" + folder.string() + "\" is not a folder.");
  std::vector<std::filesystem::path> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    std::string plain = entry.path().filename().string();
    std::ranges::transform(plain, plain.begin(),
                           [](unsigned char c) { return c == '.' ? '-' : std::tolower(c); });
    if (entry.is_regular_file() && (plain == name || plain == name + "-gz"))
      found.push_back(entry.path());
  }
  if (found.empty())
    throw std::runtime_error((folder / name).string() + " is missing, with or without .gz.");
  return std::ranges::min(found);
}

/// `part` is "train" or "t10k". Its images must have `features` pixels, unless that is 0.
inline dataset read_dataset(const std::filesystem::path& folder, const std::string& part,
                            std::size_t features = 0) {
  const std::filesystem::path image_path = find_file(folder, part + "-images-idx3-ubyte"),
                              label_path = find_file(folder, part + "-labels-idx1-ubyte");
  idx_file images(image_path, 3), labels(label_path, 1);
  if (images.items != labels.items)
    throw std::runtime_error(image_path.string() + " has " + std::to_string(images.items) +
                             " images, but " + label_path.string() + " has " +
                             std::to_string(labels.items) + " labels.");
  if (features != 0 && images.item_bytes != features)
    throw std::runtime_error(image_path.string() +
                             " has images of another size than the training set's.");
  return {images.item_bytes, std::move(images.data), std::move(labels.data)};
}

/// Ten noisy patterns of 8 by 8 pixels.
inline dataset generate_dataset(std::size_t items, unsigned seed) {
  std::mt19937 random(seed);
  dataset made{64, {}, {}};
  for (std::size_t i = 0; i < items; ++i) {
    made.labels.push_back(static_cast<std::uint8_t>(i % 10));
    for (std::size_t k = 0; k < made.features; ++k)
      made.pixels.push_back(
          static_cast<std::uint8_t>((k * (i % 10 + 1) % 11 < 4 ? 60 : 0) + random() % 190));
  }
  return made;
}
