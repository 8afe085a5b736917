// Runs a body over ranges of any kind, streaming those that are on the host.
#pragma once

#include <yoke/detail/device/cccl.hpp>
#include <yoke/algorithm/detail/operand.hpp>
#include <yoke/detail/plan/compilation.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

class sweep {
public:
  std::function<void(device&)> finish; ///< After a device's last chunk.
  bool waits = false;                  ///< Whether downloads must have arrived on return.
  bool prepares = false;               ///< A pass that is not timed and writes no column.
  std::size_t longest_chunk = max_chunk_items;

  /// Checks that the columns line up. The turn is held for as long as the sweep lives.
  sweep(pool_base& pool, const work_key& model, std::initializer_list<column*> columns);

  [[nodiscard]] runtime& pool() const { return pool_; }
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
    std::array<event, buffers> busy;
  };

  runtime& pool_;
  std::unique_lock<std::recursive_mutex> lock_;
  std::vector<column*> columns_;
  std::array<memory_kind, 3> kinds_{};
  job job_;
  partition fixed_;
  std::size_t streamed_bytes_ = 0; // Of one item.
  bool has_host_output_ = false;

  void settle_on(const shards& data, const work_key& model);

  /// Where the input is decides what bounds the work, so it is part of the model's name.
  [[nodiscard]] work_key tagged(const work_key& model) const;

  [[nodiscard]] bool streams_on(const device& d) const { return d.is_gpu() && streamed_bytes_ > 0; }
  [[nodiscard]] static std::size_t buffer_bytes(const device& d);

  /// Long enough to hide latency, short enough to fill the pipeline soon, and within the room.
  [[nodiscard]] std::size_t chunk_items(std::size_t index) const;

  void run_erased(const std::function<void(chunk&)>& body);

  void locate(chunk& c) const;

  /// Brings a chunk's host columns in, runs the body, and sends those that it wrote back.
  void convey(chunk& c, conveyor& belt, const std::function<void(chunk&)>& body) const;
};

} // namespace YOKE_ABI
} // namespace yoke::detail

#if YOKE_DEFINITIONS

namespace yoke::detail {
inline namespace YOKE_ABI {

YOKE_INLINE sweep::sweep(pool_base& pool, const work_key& model,
                         std::initializer_list<column*> columns)
    : pool_(runtime_of(pool)), lock_(pool_.lock()), columns_(columns) {
  const std::size_t size = columns_[0]->size;
  for (std::size_t i = 0; i < columns_.size(); ++i) {
    column& c = *columns_[i];
    c.slot = i;
    require_one_length(model.label, size, c.size);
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
        check_overlap(model.label, written->extent(), other->extent());
  job_.work.items = size;
  job_.work.streamed = streamed_bytes_ > 0;
  if (job_.options.is_resident) job_.work.dynamic = job_.work.multi_pass = false;
  job_.key = tagged(model);
  if (const placed_indices* const part = columns_[0]->partition) {
    job_.partition = &part->split;
    job_.first = part->first;
    job_.options.teaches = false;
  }
}

YOKE_INLINE const partition& sweep::fix_split() {
  job_.work.dynamic = job_.work.multi_pass = false;
  if (job_.partition == nullptr) {
    fixed_ = pool_.plan(job_.work, job_.key);
    job_.partition = &fixed_;
  }
  return *job_.partition;
}

YOKE_INLINE void sweep::settle_on(const shards& data, const work_key& model) {
  data.require_pool(pool_);
  if (job_.partition != nullptr && *job_.partition != data.partition)
    throw invalid_argument(
        text({model.label, " was given vectors split ", partition_text(*job_.partition), " and ",
              partition_text(data.partition),
              ", which do not line up. Move one with yoke::redistribute."}));
  job_.partition = &data.partition;
  job_.options.is_resident = true;
}

YOKE_INLINE work_key sweep::tagged(const work_key& model) const {

  const char* const where = job_.work.streamed         ? " (streamed)"
                            : job_.options.is_resident ? ""
                                                       : " (indices)";
  return {model.label + where, model.types};
}

YOKE_INLINE std::size_t sweep::buffer_bytes(const device& d) {
  return d.mem.staging_bytes() / buffers / alignment * alignment;
}

YOKE_INLINE std::size_t sweep::chunk_items(std::size_t index) const {
  const device_properties d = pool_.properties(index);
  const std::size_t bytes = d.staging_bytes / buffers / alignment * alignment;
  if (!d.is_gpu || streamed_bytes_ == 0) // A CPU reads the host's memory where it is.
    return streamed_bytes_ > 0 && pool_.has_progress_callback()
               ? std::min(size() / 64 + 1, longest_chunk)
               : longest_chunk;
  const double share =
      static_cast<double>(size() * streamed_bytes_) / static_cast<double>(pool_.size());
  const double unit = d.bytes_per_latency, best = std::max(std::sqrt(share * unit) / 2, 4 * unit);
  const auto on_host =
      static_cast<std::size_t>(std::ranges::count_if(columns_, &column::is_on_host));
  const std::size_t room = bytes - std::min(bytes, (on_host - 1) * alignment);
  if (room < streamed_bytes_)
    throw capacity_error(
        text({"streaming needs ", bytes_text(buffers * (streamed_bytes_ + on_host * alignment)),
              " of staging on ", device_text(index, pool_.infos()[index]), ", which has ",
              bytes_text(d.staging_bytes), ". Raise the budget, or use smaller elements."}),
        buffers * (streamed_bytes_ + on_host * alignment), {d.staging_bytes});
  return std::clamp<std::size_t>(static_cast<std::size_t>(best), streamed_bytes_, room) /
         streamed_bytes_;
}

YOKE_INLINE void sweep::run_erased(const std::function<void(chunk&)>& body) {
  std::vector<conveyor> conveyors(pool_.size());
  std::vector<std::size_t> most(pool_.size());
  for (std::size_t i = 0; i < pool_.size(); ++i)
    most[i] = size() > 0 ? chunk_items(i) : 1;
  const bool reports = streamed_bytes_ > 0 && !prepares;
  job_.options.may_calibrate = true;
  job_.options.is_timed = !prepares;
  job_.options.waits = waits || has_host_output_;
  job_.options.reports_progress = reports;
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
    if (has_host_output_) d.main.wait_for(d.out.record());
    if (finish) finish(d);
  };
  run_result result = pool_.run(job_);
  if (const placed_indices* part = columns_[0]->partition; part && part->result)
    *part->result = std::move(result);
}

YOKE_INLINE void sweep::locate(chunk& c) const {
  for (const column* col : columns_) {
    if (col->resident != nullptr)
      c.data[col->slot] =
          col->resident->at(c.d.index, c.first - col->resident->partition.offset(c.d.index));
    if (col->is_on_host()) c.data[col->slot] = col->host + c.first * col->element_bytes;
  }
}

YOKE_INLINE void sweep::convey(chunk& c, conveyor& belt,
                               const std::function<void(chunk&)>& body) const {
  device& d = c.d;
  std::byte* next = d.mem.staging() + belt.issued % buffers * buffer_bytes(d);
  if (belt.issued == 0) d.in.wait_for(d.main.record()); // Earlier work may still use the room.
  event& busy = belt.busy[belt.issued++ % buffers];
  if (!busy.reached()) busy.wait();
  const auto on_host = c.data;
  for (const column* col : columns_) {
    if (!col->is_on_host()) continue;
    const std::size_t bytes = c.size * col->element_bytes;
    c.data[col->slot] = std::exchange(next, next + ceil_div(bytes, alignment) * alignment);
    if (col->reads)
      d.link.upload(c.data[col->slot], on_host[col->slot], bytes, kinds_[col->slot], d.in);
  }
  d.main.wait_for(d.in.record());
  body(c);
  busy = d.main.record();
  if (!has_host_output_ || prepares) return;
  d.out.wait_for(busy);
  for (const column* col : columns_)
    if (col->is_on_host() && col->writes)
      d.link.download(on_host[col->slot], c.data[col->slot], c.size * col->element_bytes,
                      kinds_[col->slot], d.out);
  busy = d.out.record();
}

} // namespace YOKE_ABI
} // namespace yoke::detail
#endif
