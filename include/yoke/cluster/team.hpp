#pragma once

#include <yoke/algorithm/detail/operand.hpp>
#include <yoke/cluster/quorum.hpp>
#include <yoke/pool/explain.hpp>

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

/// What every rank learns of every device after a call.
struct shared_timing {
  std::size_t items = 0;
  double seconds = 0;
  std::uint32_t passes = 0, warm = 0;
};

/// The state of a cluster on one rank.
class team {
public:
  pool_base& pool;
  quorum ranks;
  std::vector<device_info> devices; ///< Of every rank, in order.
  partition devices_by_rank;
  partition ranks_by_machine;          ///< Consecutive ranks on one machine are a group.
  std::optional<communicator> machine; ///< This rank's group.
  std::optional<communicator> leaders; ///< The first of each group; unused on the others.
  ledger history;
  std::vector<std::string> notes;
  std::size_t sent_bytes = 0; ///< Of buffers, to other groups.

  team(pool_base& local, MPI_Comm comm, std::string machine_name) : pool(local), ranks(comm) {
    if (machine_name.empty()) {
      std::array<char, MPI_MAX_PROCESSOR_NAME> name{};
      int length = 0;
      MPI_Get_processor_name(name.data(), &length);
      machine_name = name.data();
    }
    ranks.together("a new cluster", [&] { pool.wait(); });
    form_groups(ranks.world.gather(stable_hash(machine_name)));
    divide_gpus(machine_name);

    std::vector<std::size_t> counts;
    for (const std::string& packed : ranks.world.gather(pack(pool.devices()))) {
      const auto theirs = unpack<std::vector<device_info>>(packed);
      for (device_info d : theirs) {
        d.name += text({" on rank ", counts.size()});
        d.uuid +=
            text({"@", counts.size()}); // Keeps its speeds apart from those of the pool alone.
        devices.push_back(std::move(d));
      }
      counts.push_back(theirs.size());
    }
    devices_by_rank = partition(std::move(counts));
  }

  [[nodiscard]] std::size_t first_device() const {
    return devices_by_rank.offset(ranks.world.rank());
  }

  /// The index of the part of `p` that holds item `i`.
  static std::size_t holder(const partition& p, std::size_t i) {
    std::size_t part = 0;
    while (p.offset(part + 1) <= i)
      ++part;
    return part;
  }

  /// This rank's counts.
  [[nodiscard]] partition own_part(const partition& all) const {
    require_devices(all, devices.size());
    const auto first = all.counts().begin() + static_cast<std::ptrdiff_t>(first_device());
    return partition({first, first + static_cast<std::ptrdiff_t>(pool.size())});
  }

  /// Every rank computes it, from the same numbers, and they check that they did.
  partition plan(const workload& work) {
    const std::string call =
        text({"\"", display_name(work.name), "\" of ", work.items, " items (grain ", work.grain,
              ", ", work.bytes_per_item, " + ", work.fixed_bytes, " bytes",
              work.multi_pass ? ", multi_pass" : "", work.dynamic ? ", dynamic" : "", ")"});
    if (work.bytes_per_item > 0 || work.fixed_bytes > 0) {
      std::vector<std::size_t> memory(devices.size());
      ranks.together(call, [&] {
        std::ranges::copy(available_memory(pool.devices()), &memory[first_device()]);
      });
      share(memory);
      for (std::size_t i = 0; i < devices.size(); ++i)
        devices[i].available_memory = memory[i];
    }
    partition split;
    const std::exception_ptr thrown = quorum::attempt([&] {
      const auto turn = core_of(pool).turn();
      split = core_of(pool).policy->plan(devices, work);
    });
    const std::string counts = partition_text(split);
    ranks.agree(call + " split " +
                    (counts.size() < 100 ? counts : text({"#", stable_hash(counts)})),
                thrown);
    return split;
  }

  /// Plans `work`, has `part` do this rank's items, and shares the timings. Returns who took what.
  partition execute(const workload& work, const std::function<void(const placed_indices&)>& part) {
    const partition split = plan(work);
    core& local = core_of(pool);
    std::vector<shared_timing> shared(devices.size());
    ranks.together(std::string(display_name(work.name)), [&] {
      const auto turn = local.turn();
      if (local.keeper.oldest() != nullptr) local.wait();
      local.keeper.last_timings.clear();
      placed_indices own{work, own_part(split), split.offset(first_device())};
      own.work.items = own.split.total();
      part(own);
      local.wait(); // Only then is a lost device known.
      for (const timing& t : local.keeper.last_timings)
        shared[first_device() + t.device] = {
            t.items, t.seconds,
            static_cast<std::uint32_t>(
                local.keeper.history.records.at(work.name).shares[t.device].passes),
            t.warm};
    });
    share(shared);
    return learn(work, shared);
  }

private:
  /// One value a device, of which each rank has filled in its own.
  template <class T>
  void share(std::vector<T>& values) const {
    ranks.world.share(reinterpret_cast<std::byte*>(values.data()), devices_by_rank * sizeof(T));
  }

  void form_groups(const std::vector<std::uint64_t>& machines) {
    std::vector<std::size_t> sizes;
    for (std::size_t r = 0; r < machines.size(); ++r) {
      if (r == 0 || machines[r] != machines[r - 1]) sizes.push_back(0);
      ++sizes.back();
    }
    ranks_by_machine = partition(std::move(sizes));
    machine.emplace(ranks.world.get(),
                    static_cast<int>(holder(ranks_by_machine, ranks.world.rank())));
    leaders.emplace(ranks.world.get(), machine->rank() == 0 ? 0 : 1);
  }

  /// Ranks whose default pools took the same GPUs of one machine deal them out in turn.
  void divide_gpus(const std::string& machine_name) {
    const std::shared_ptr<core>& local = access::inside(pool);
    const std::vector<device_info> own = local->devices.chosen.members;
    std::string key = machine_name;
    for (const device_info& d : own)
      key += d.uuid + d.name;
    const bool may_divide = local->devices.chosen.is_default && own[0].kind == device_kind::gpu;
    const std::vector<std::uint64_t> keys = ranks.world.gather(may_divide ? stable_hash(key) : 0);
    const auto me = keys.begin() + static_cast<std::ptrdiff_t>(ranks.world.rank());
    const auto sharers = static_cast<std::size_t>(std::ranges::count(keys, *me));
    const auto place = static_cast<std::size_t>(std::count(keys.begin(), me, *me));
    ranks.together("a new cluster", [&] {
      if (!may_divide || sharers == 1 || own.size() == 1) return;
      if (local.use_count() > 1) {
        notes.emplace_back("Its GPUs are shared with other ranks, as the pool had containers "
                           "already. Make the cluster first.");
        return;
      }
      std::string list;
      for (std::size_t i = place % own.size(); i < own.size(); i += sharers)
        list += text({own[i].ordinal, ","});
      access::restart(pool, list);
    });
  }

  partition learn(const workload& work, const std::vector<shared_timing>& shared) {
    std::vector<std::size_t> counts;
    std::vector<timing> timings;
    work_record& record = history.touch(work.name, devices.size());
    double longest = 0;
    for (std::size_t i = 0; i < shared.size(); ++i) {
      const shared_timing& t = shared[i];
      counts.push_back(t.items);
      if (t.items > 0) timings.push_back({i, t.items, t.seconds, t.warm != 0});
      ledger::note_share(record.shares[i], t.items, t.passes, t.seconds);
      record.shares[i].fit = items_that_fit(devices[i], work);
      longest = std::max(longest, t.seconds);
    }
    ++record.calls;
    ledger::note_call(record, work.dynamic ? split_kind::dealt : split_kind::planned, work.items,
                      longest);
    const auto turn = core_of(pool).turn();
    if (!timings.empty()) core_of(pool).policy->observe(devices, work, timings);
    return partition(std::move(counts));
  }
};

} // namespace yoke::detail::inline YOKE_ABI
