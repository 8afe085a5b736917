// Labelled images: read from MNIST-format IDX files, or generated.
#pragma once

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <filesystem>
#include <iostream>
#include <memory>
#include <random>
#include <set>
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

  /// Swaps the rows and columns of each image, which has `rows` rows now.
  void transpose(std::size_t rows) {
    const std::size_t columns = features / rows;
    for (std::size_t i = 0; i < size(); ++i) {
      const std::vector<std::uint8_t> old(row(i), row(i + 1));
      for (std::size_t k = 0; k < features; ++k)
        row(i)[k % columns * rows + k / columns] = old[k];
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
  std::size_t items = 0, rows = 1, item_bytes = 1;
  std::vector<std::uint8_t> data;

  idx_file(const std::filesystem::path& path, unsigned dimensions)
      : name_(path.string()), file_(gzopen(name_.c_str(), "rb"), gzclose) {
    constexpr std::size_t limit = std::size_t{1} << 32, step = 1 << 20;
    if (!file_) refuse("cannot be opened");
    if (number() != 0x800 + dimensions)
      refuse(std::string("is not an IDX file of ") + (dimensions == 1 ? "labels" : "images"));
    items = number();
    if (dimensions == 3) {
      rows = number();
      item_bytes = rows * number();
    }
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

/// Returns what a folder holds, in order. That is nothing if it is no folder or cannot be read.
inline std::set<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::error_code ignored;
  return {std::filesystem::directory_iterator(folder, ignored), {}};
}

/// Copies of these files differ in letter case, in a dot before `idx`, and in `.gz`.
inline std::string plain_name(const std::filesystem::path& file) {
  std::string name = file.filename().string();
  std::ranges::transform(name, name.begin(),
                         [](unsigned char c) { return c == '.' ? '-' : std::tolower(c); });
  return name.ends_with("-gz") ? name.substr(0, name.size() - 3) : name;
}

/// The four files of one data set.
struct idx_set {
  std::filesystem::path folder;
  std::string split; ///< Such as "emnist-digits". It is empty for files with MNIST's names.

  friend bool operator<(const idx_set& a, const idx_set& b) { return a.name() < b.name(); }

  /// Returns the value of --data that chooses it.
  [[nodiscard]] std::string name() const {
    return (split.empty() ? folder : folder / split).string();
  }

  /// `part` is "train" or "t10k", and `kind` is "images-idx3" or "labels-idx1".
  [[nodiscard]] std::filesystem::path file(const std::string& part, const std::string& kind) const {
    const std::string start = split.empty() ? part : split + (part == "t10k" ? "-test" : "-train");
    const std::string wanted = start + "-" + kind + "-ubyte";
    const std::set<std::filesystem::path> entries = entries_of(folder);
    std::string held;
    std::size_t listed = 0;
    for (const std::filesystem::path& entry : entries) {
      if (plain_name(entry) == wanted && std::filesystem::is_regular_file(entry)) return entry;
      if (++listed <= most_listed) held += (listed > 1 ? ", " : "") + entry.filename().string();
    }
    if (listed > most_listed) held += " and " + std::to_string(listed - most_listed) + " more";
    throw std::runtime_error((folder / wanted).string() +
                             " is missing, with or without .gz. The folder holds " +
                             (held.empty() ? "nothing that can be read" : held) + ".");
  }

  static constexpr std::size_t most_listed = 30;
};

/// Returns the sets whose training images are in this very folder.
inline std::set<idx_set> sets_in(const std::filesystem::path& folder) {
  const std::string images = "train-images-idx3-ubyte";
  std::set<idx_set> sets;
  for (const std::filesystem::path& entry : entries_of(folder)) {
    const std::string name = plain_name(entry);
    if (name == images) return {{folder, ""}};
    if (name.starts_with("emnist-") && name.ends_with("-" + images))
      sets.insert({folder, name.substr(0, name.size() - images.size() - 1)});
  }
  return sets;
}

/// `data` is the files' folder, torchvision's folder for them or its root, or FOLDER/emnist-SPLIT.
inline idx_set find_set(const std::filesystem::path& data) {
  if (!std::filesystem::is_directory(data)) {
    const std::filesystem::path folder = data.has_parent_path() ? data.parent_path() : ".";
    if (plain_name(data).starts_with("emnist-") && std::filesystem::is_directory(folder))
      return {folder, plain_name(data)};
    throw std::runtime_error("\"" + data.string() + "\" is not a folder.");
  }
  std::set<idx_set> sets = sets_in(data);
  if (sets.empty()) {
    sets = sets_in(data / "raw");
    for (const std::filesystem::path& entry : entries_of(data))
      sets.merge(sets_in(entry / "raw"));
  }
  if (sets.size() <= 1) return sets.empty() ? idx_set{data, ""} : *sets.begin();

  const idx_set balanced{sets.begin()->folder, "emnist-balanced"};
  const auto is_beside = [&](const idx_set& set) { return set.folder == balanced.folder; };
  if (sets.contains(balanced) && std::ranges::all_of(sets, is_beside)) return balanced;
  std::string names;
  for (const idx_set& set : sets)
    names += (names.empty() ? "" : ", ") + set.name();
  throw std::runtime_error(data.string() + " holds several data sets. Give --data one of " + names +
                           ".");
}

/// `part` is "train" or "t10k". Its images must have `features` pixels, unless that is 0.
inline dataset read_dataset(const std::filesystem::path& data, const std::string& part,
                            std::size_t features = 0) {
  const idx_set set = find_set(data);
  const std::filesystem::path image_path = set.file(part, "images-idx3"),
                              label_path = set.file(part, "labels-idx1");
  if (part == "train" && set.name() != data.string())
    std::cerr << "Reading --data " << set.name() << '\n';
  idx_file images(image_path, 3), labels(label_path, 1);
  if (images.items != labels.items)
    throw std::runtime_error(image_path.string() + " has " + std::to_string(images.items) +
                             " images, but " + label_path.string() + " has " +
                             std::to_string(labels.items) + " labels.");
  if (features != 0 && images.item_bytes != features)
    throw std::runtime_error(image_path.string() +
                             " has images of another size than the training set's.");
  dataset read{images.item_bytes, std::move(images.data), std::move(labels.data)};
  if (!set.split.empty()) read.transpose(images.rows); // EMNIST stores its images transposed.
  return read;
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
