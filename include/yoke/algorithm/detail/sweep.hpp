// Runs a body over ranges of any kind, streaming those that are on the host.
#pragma once

#include <yoke/algorithm/detail/operand.hpp>
#include <yoke/device/cccl.hpp>
#include <yoke/plan/compilation.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

class sweep {
public:
  std::function<void(device&)> finish; ///< After a device's last chunk.
  bool waits = false;                  ///< Whether downloads must have arrived on return.
  bool prepares = false;               ///< A pass that is not timed and writes no column.
  std::size_t longest_chunk = max_chunk_items;

  /// Checks that the columns line up. The turn is held for as long as the sweep lives.
  sweep(pool_base& pool, const std::string& model, std::initializer_list<column*> columns);

  [[nodiscard]] core& pool() const { return pool_; }
  [[nodiscard]] std::size_t size() const { return job_.work.items; }

  /// From here on each device has one run of items, the same in every `run`.
  const partition& fix_split();

  /// Calls `body(chunk&)` on each device's thread, in order of position there.
  template <class Body>
  void run(Body body) {
    run_erased(std::ref(body));
  }

private:
  /// Upload, kernel and download each have a buffer, and the host fills a fourth.
  static constexpr std::size_t buffers = 4, alignment = 256;

  struct conveyor {
    std::size_t issued = 0;
    std::array<mark, buffers> busy;
  };

  core& pool_;
  std::unique_lock<std::recursive_mutex> turn_;
  std::vector<column*> columns_;
  std::array<memory_kind, 3> kinds_{};
  job job_;
  partition fixed_;
  std::size_t streamed_bytes_ = 0; // Of one item.
  bool has_host_output_ = false;

  void settle_on(const shards& data, const std::string& model);

  /// Where the input is decides what bounds the work, so it is part of the model's name.
  [[nodiscard]] std::string tagged(const std::string& model) const;

  [[nodiscard]] bool streams_on(const device& d) const { return d.is_gpu() && streamed_bytes_ > 0; }
  [[nodiscard]] static std::size_t buffer_bytes(const device& d);

  /// Long enough to hide latency, short enough to fill the pipeline soon, and within the room.
  [[nodiscard]] std::size_t chunk_items(const device& d) const;

  void run_erased(const std::function<void(chunk&)>& body);

  void locate(chunk& c) const;

  /// Brings a chunk's host columns in, runs the body, and sends those that it wrote back.
  void convey(chunk& c, conveyor& belt, const std::function<void(chunk&)>& body) const;
};

} // namespace yoke::detail::inline YOKE_ABI

#if YOKE_DEFINITIONS

namespace yoke::detail::inline YOKE_ABI {

YOKE_INLINE sweep::sweep(pool_base& pool, const std::string& model,
                         std::initializer_list<column*> columns)
    : pool_(core_of(pool)), turn_(pool_.turn()), columns_(columns) {
  const std::size_t size = columns_[0]->size;
  for (std::size_t i = 0; i < columns_.size(); ++i) {
    column& c = *columns_[i];
    c.slot = i;
    require_one_length(display_name(model), size, c.size);
    if (c.work != nullptr) job_.work = *c.work;
    if (c.resident != nullptr) settle_on(*c.resident, model);
    if (!c.is_on_host()) continue;
    kinds_[i] = pool_.host_kind(c.host, size * c.element_bytes);
    streamed_bytes_ += c.element_bytes;
    has_host_output_ = has_host_output_ || c.writes;
  }
  for (const column* written : columns_)
    for (const column* other : columns_)
      if (written->writes && other->work == nullptr)
        check_overlap(display_name(model), written->extent(), other->extent());
  job_.work.items = size;
  job_.work.streamed = streamed_bytes_ > 0;
  if (job_.is_resident) job_.work.dynamic = job_.work.multi_pass = false;
  if (job_.work.name.empty()) job_.work.name = tagged(model);
  if (const placed_indices* const part = columns_[0]->placed) {
    job_.placed = &part->split;
    job_.first = part->first;
    job_.teaches = false;
  }
}

YOKE_INLINE const partition& sweep::fix_split() {
  job_.work.dynamic = job_.work.multi_pass = false;
  if (job_.placed == nullptr) {
    pool_.catch_up(job_.work);
    fixed_ = pool_.policy->plan(pool_.infos(), job_.work);
    job_.placed = &fixed_;
  }
  return *job_.placed;
}

YOKE_INLINE void sweep::settle_on(const shards& data, const std::string& model) {
  data.require_pool(pool_);
  if (job_.placed != nullptr && *job_.placed != data.cut)
    throw invalid_argument(text({display_name(model), " was given vectors split ",
                                 partition_text(*job_.placed), " and ", partition_text(data.cut),
                                 ", which do not line up. Move one with yoke::redistribute."}));
  job_.placed = &data.cut;
  job_.is_resident = true;
}

YOKE_INLINE std::string sweep::tagged(const std::string& model) const {
  const std::string_view label = display_name(model);
  const char* const where = job_.work.streamed ? " (streamed)"
                            : job_.is_resident ? ""
                                               : " (indices)";
  return text({label, where, std::string_view(model).substr(label.size())});
}

YOKE_INLINE std::size_t sweep::buffer_bytes(const device& d) {
  return d.mem.staging_bytes() / buffers / alignment * alignment;
}

YOKE_INLINE std::size_t sweep::chunk_items(const device& d) const {
  if (!streams_on(d)) // A CPU reads the host's memory where it is.
    return streamed_bytes_ > 0 && pool_.on_progress ? std::min(size() / 64 + 1, longest_chunk)
                                                    : longest_chunk;
  const double share =
      static_cast<double>(size() * streamed_bytes_) / static_cast<double>(pool_.size());
  const double unit = d.bytes_per_latency(), best = std::max(std::sqrt(share * unit) / 2, 4 * unit);
  const auto on_host =
      static_cast<std::size_t>(std::ranges::count_if(columns_, &column::is_on_host));
  const std::size_t room = buffer_bytes(d) - std::min(buffer_bytes(d), (on_host - 1) * alignment);
  if (room < streamed_bytes_)
    throw capacity_error(
        text({"streaming needs ", bytes_text(buffers * (streamed_bytes_ + on_host * alignment)),
              " of staging on ", device_text(d.index, d.info), ", which has ",
              bytes_text(d.mem.staging_bytes()), ". Raise the budget, or use smaller elements."}),
        buffers * (streamed_bytes_ + on_host * alignment), {d.mem.staging_bytes()});
  return std::clamp<std::size_t>(static_cast<std::size_t>(best), streamed_bytes_, room) /
         streamed_bytes_;
}

YOKE_INLINE void sweep::run_erased(const std::function<void(chunk&)>& body) {
  std::vector<conveyor> conveyors(pool_.size());
  std::vector<std::size_t> most(pool_.size());
  for (const std::size_t i : pool_.devices.everyone())
    most[i] = size() > 0 ? chunk_items(pool_.devices[i]) : 1;
  const bool reports = streamed_bytes_ > 0 && !prepares;
  job_.may_deal = true;
  job_.is_timed = !prepares;
  job_.waits = waits || has_host_output_;
  job_.reports_progress = reports;
  job_.body = [&](shard& piece) {
    device& d = access::device_of(piece);
    for (std::size_t at = piece.begin(), n = 0; at < piece.end(); at += n) {
      n = std::min(most[d.index], piece.end() - at);
      shard s = access::make_shard(d, {at, n}); // Its scratch serves the next chunk too.
      chunk c{s, d, at, n, at + n == piece.end(), {}};
      locate(c);
      streams_on(d) ? convey(c, conveyors[d.index], body) : body(c);
      if (reports && !pool_.advance(n)) return;
    }
  };
  job_.finish = [&](device& d) {
    if (has_host_output_) d.main.follow(d.out.here());
    if (finish) finish(d);
  };
  pool_.run(job_);
}

YOKE_INLINE void sweep::locate(chunk& c) const {
  for (const column* col : columns_) {
    if (col->resident != nullptr)
      c.data[col->slot] =
          col->resident->at(c.d.index, c.first - col->resident->cut.offset(c.d.index));
    if (col->is_on_host()) c.data[col->slot] = col->host + c.first * col->element_bytes;
  }
}

YOKE_INLINE void sweep::convey(chunk& c, conveyor& belt,
                               const std::function<void(chunk&)>& body) const {
  device& d = c.d;
  std::byte* next = d.mem.staging() + belt.issued % buffers * buffer_bytes(d);
  if (belt.issued == 0) d.in.follow(d.main.here()); // Earlier work may still use the room.
  mark& busy = belt.busy[belt.issued++ % buffers];
  if (!busy.reached()) busy.wait();
  const auto on_host = c.data;
  for (const column* col : columns_) {
    if (!col->is_on_host()) continue;
    const std::size_t bytes = c.size * col->element_bytes;
    c.data[col->slot] = std::exchange(next, next + ceil_div(bytes, alignment) * alignment);
    if (col->reads)
      d.link.upload(c.data[col->slot], on_host[col->slot], bytes, kinds_[col->slot], d.in);
  }
  d.main.follow(d.in.here());
  body(c);
  busy = d.main.here();
  if (!has_host_output_ || prepares) return;
  d.out.follow(busy);
  for (const column* col : columns_)
    if (col->is_on_host() && col->writes)
      d.link.download(on_host[col->slot], c.data[col->slot], c.size * col->element_bytes,
                      kinds_[col->slot], d.out);
  busy = d.out.here();
}

} // namespace yoke::detail::inline YOKE_ABI
#endif
