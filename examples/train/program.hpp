// The training program, but for what differs between one machine and several.
#pragma once

#include "../flags.hpp"
#include "softmax.hpp"

#ifdef TRAIN_WITH_NCCL
#include <yoke/nccl.hpp>
#endif

#include <fstream>
#include <iomanip>
#include <ostream>

inline constexpr const char* usage = R"(Trains a softmax classifier on unequal devices.

  --data DIR       MNIST-format IDX files, plain or gzipped (default: a small generated set)
  --policy NAME    throughput (default), equal, memory, or weights such as 3,1
  --reducer NAME   auto (default), staged, p2p or nccl
  --devices LIST   such as 0,2-3 or cpu:4 (default: YOKE_DEVICES, or the GPUs that a trial finds fastest)
  --batch N|max    items a step (default 256); max is the most that fit in one pass
  --epochs N       passes over the data (default 8)
  --limit N        use only N training and N test images
  --memory SIZE    use at most this much of each device, such as 64M
  --save FILE      write the weights, one a line
)";

inline flags read_flags(int argc, char** argv) {
  return {argc,
          argv,
          {"--data", "--policy", "--reducer", "--devices", "--batch", "--epochs", "--limit",
           "--memory", "--save"},
          {"--help"}};
}

inline yoke::any_reducer choose_reducer(const std::string& name) {
  if (name == "auto") return yoke::auto_reducer{};
  if (name == "staged" || name == "host" || name == "host_staged")
    return yoke::host_staged_reducer{};
  if (name == "p2p") return yoke::p2p_reducer{};
#ifdef TRAIN_WITH_NCCL
  if (name == "nccl") return yoke::nccl_reducer{};
#endif
  throw std::invalid_argument(
      "--reducer is \"" + name +
      "\", but must be auto, staged, p2p, or nccl in a GPU build that has NCCL.");
}

inline yoke::any_policy choose_policy(const std::string& name) {
  if (name == "throughput") return yoke::throughput_weighted{};
  if (name == "equal") return yoke::equal_split{};
  if (name == "memory") return yoke::memory_weighted{};
  if (name.find_first_of("0123456789") == std::string::npos)
    throw std::invalid_argument(
        "--policy is \"" + name +
        "\", but must be throughput, equal, memory, or weights such as 3,1.");
  return yoke::fixed_weights::parse(name);
}

inline yoke::device_pool<yoke::any_policy, yoke::any_reducer>
make_pool(const flags& given, const std::string& devices) {
  yoke::any_policy policy = choose_policy(given.word("--policy", "throughput"));
  const yoke::pool_options options{.devices = devices, .memory_limit = given.bytes("--memory")};
  return yoke::device_pool(options, std::move(policy),
                           choose_reducer(given.word("--reducer", "auto")));
}

/// Fails now if `save` would fail after the training. It leaves the file as it was.
inline void check_writable(const std::string& path) {
  const bool is_new = !std::filesystem::exists(std::filesystem::symlink_status(path));
  if (!std::ofstream(path, std::ios::app)) throw std::runtime_error("cannot write " + path + ".");
  if (is_new) std::filesystem::remove(path);
}

inline void save(const std::vector<float>& weights, const std::string& path) {
  std::ofstream file(path);
  for (const float w : weights)
    file << std::setprecision(9) << w << '\n';
  if (!file.flush()) throw std::runtime_error("cannot write " + path + ".");
}

/// The data and the settings that the flags ask for.
struct task {
  dataset training, test;
  std::size_t classes, epochs;
  std::size_t batch; ///< 0 for the most that fit.

  explicit task(const flags& given)
      : epochs(given.count("--epochs", 8)),
        batch(given.word("--batch") == "max" ? 0 : given.count("--batch", 256)) {
    const bool has_files = given.has("--data");
    const std::size_t limit = given.count("--limit", SIZE_MAX);
    training = has_files ? read_dataset(given.text("--data"), "train") : generate_dataset(4000, 1);
    test = has_files ? read_dataset(given.text("--data"), "t10k", training.features)
                     : generate_dataset(1000, 2);
    classes = 1U + std::max(std::ranges::max(training.labels), std::ranges::max(test.labels));
    for (dataset* part : {&training, &test}) {
      part->shuffle();
      part->keep(limit);
    }
    batch = std::min(batch, training.size());
  }
};

/// `team` is `pool`, or a cluster that it is part of. Only the leader writes files.
template <class Team>
void train(Team& team, yoke::pool_base& pool, const task& job, const flags& given,
           std::ostream& out, bool is_leader = true) {
  const auto& [training, test, classes, epochs, wanted_batch] = job;
  std::size_t batch = wanted_batch;
  softmax model(pool, training.features, classes);
  if (batch == 0) {
    static_cast<void>(
        team.plan(model.batch_of(1, "size"))); // Fails clearly if not even one item fits.
    batch = yoke::max_items(team.devices(), model.batch_of(0, "size"));
  }
  batch = std::min(batch, training.size());
  out << training.size() << " images of " << training.features << " pixels, in batches of " << batch
      << " on " << team.size() << (team.size() == 1 ? " device\n" : " devices\n") << std::fixed
      << std::setprecision(3);

  // The rate suits the batch and the length of a row, and falls in a line to nothing.
  const double peak = std::min(static_cast<double>(batch) / 256, 1.0) * 60 /
                      std::max(static_cast<double>(training.features), 200.0);
  const auto total = static_cast<double>(epochs) * static_cast<double>(training.size());
  for (std::size_t epoch = 0; epoch < epochs; ++epoch) {
    for (std::size_t first = 0; first < training.size(); first += batch) {
      const double left = 1 - static_cast<double>(epoch * training.size() + first) / total;
      model.step(team, training, first, std::min(batch, training.size() - first),
                 static_cast<float>(peak * left));
    }
    out << "epoch " << epoch + 1 << " of " << epochs << ": loss "
        << model.take_loss(team) / static_cast<double>(training.size()) << '\n'
        << std::flush;
  }
  out << "test accuracy " << model.accuracy(team, test) << '\n' << team.report();
  if (given.has("--save") && is_leader) save(model.weights(pool.size() - 1), given.text("--save"));
}
