#pragma once

#include <yoke/device/nvtx.hpp>
#include <yoke/plan/dealer.hpp>
#include <yoke/pool/job.hpp>
#include <yoke/pool/progress.hpp>
#include <yoke/pool/shard.hpp>
#include <yoke/pool/timekeeper.hpp>

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

namespace yoke::detail::inline YOKE_ABI {

/// One job while its bodies run. Each device's thread calls `run_on`.
class execution {
public:
  /// `log` is null for an untimed job; `deal` is empty where `split` says who does what.
  execution(const job& what, const partition& split, std::optional<dealer> deal, timekeeper& keeper,
            run_log* log, work_record* record, const progress_callback& on_progress)
      : job_(what), split_(split), dealer_(std::move(deal)), keeper_(keeper), log_(log),
        record_(record), on_progress_(on_progress), counts_(split.counts().size()) {}

  [[nodiscard]] partition used() const { return dealer_ ? partition(counts_) : split_; }

  void run_on(device& d, std::size_t fit) {
    const nvtx_range range(job_.work.name);
    try {
      if (dealer_) {
        take_dealt_pieces(d);
      } else {
        take_share(d, fit);
      }
      if (job_.finish && counts_[d.index] > 0) job_.finish(d);
      if (job_.waits) d.main.synchronize();
      d.link.flush();
      keeper_.read_ended(d);
    } catch (...) {
      stopped_ = true;
      throw;
    }
  }

  /// Counts items as handed over. False once the job has failed, so that the others stop early.
  bool advance(std::size_t items) {
    if (!on_progress_) return !stopped_;
    const std::lock_guard lock(mutex_);
    if (stopped_) return false;
    done_ += items;
    if (on_progress_({display_name(job_.work.name), done_, job_.work.items})) return true;
    stopped_ = true;
    throw cancelled(text({display_name(job_.work.name), " was cancelled after ", done_, " of ",
                          job_.work.items, " items."}));
  }

private:
  const job& job_;
  const partition& split_;
  std::optional<dealer> dealer_;
  timekeeper& keeper_;
  run_log* log_;
  work_record* record_;
  const progress_callback& on_progress_;
  std::vector<std::size_t> counts_;
  std::mutex mutex_;
  std::atomic<bool> stopped_{false};
  std::size_t done_ = 0;

  void run_piece(device& d, piece p, std::size_t pass) {
    const std::size_t allocations = d.mem.allocations();
    lap timed{p.size};
    if (log_ != nullptr) timed.start = d.main.time();
    {
      shard s = access::make_shard(
          d, {job_.first + p.begin, p.size, pass, dealer_ ? nullptr : &split_, job_.first},
          bytes_needed(job_.work, p.size));
      job_.body(s);
    }
    d.api.check_launches();
    d.api.select(); // The body may have left another device current.
    counts_[d.index] += p.size;
    timed.warm = record_ != nullptr && std::exchange(record_->shares[d.index].has_run, true) &&
                 d.mem.allocations() == allocations;
    if (log_ != nullptr) {
      timed.stop = d.main.time();
      log_->laps[d.index].push_back(std::move(timed));
    }
    if ((takes_pieces(job_.work) || dealer_) && !job_.reports_progress) advance(p.size);
  }

  /// In as few passes as fit, of about one size.
  void take_share(device& d, std::size_t fit) {
    const std::size_t grain = job_.work.grain, count = split_.counts()[d.index];
    const std::size_t passes = takes_pieces(job_.work) ? ceil_div(count, std::max(fit, grain)) : 1;
    const std::size_t size = ceil_div(ceil_div(count, grain), passes) * grain;
    for (std::size_t at = 0, pass = 0; at < count && (pass == 0 || !stopped_); at += size, ++pass) {
      run_piece(d, {split_.offset(d.index) + at, std::min(size, count - at)}, pass);
      if (log_ == nullptr || pass < 16) continue;
      lap& old = log_->laps[d.index][pass - 16]; // Bounds the events of a job of many passes.
      old.stop.wait();
      keeper_.read(d, old);
    }
  }

  /// Two pieces are in flight, so that the device is never idle while the next is chosen.
  void take_dealt_pieces(device& d) {
    std::deque<lap>& laps = log_->laps[d.index];
    for (std::size_t ended = 0; !stopped_;) {
      piece next;
      if (laps.size() - ended < 2) {
        const std::lock_guard lock(mutex_);
        next = dealer_->take(d.index);
        if (next.size == 0 && (dealer_->finished() || ended == laps.size())) return;
      }
      if (next.size > 0) {
        run_piece(d, next, laps.size());
        if (d.is_gpu()) continue;
      }
      lap& oldest = laps[ended++];
      oldest.stop.wait();
      keeper_.read(d, oldest);
      const std::lock_guard lock(mutex_);
      dealer_->ended(d.index, oldest.items, oldest.seconds);
    }
  }
};

} // namespace yoke::detail::inline YOKE_ABI
