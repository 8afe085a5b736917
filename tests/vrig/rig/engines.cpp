#include "engines.hpp"

#include <list>
#include <thread>

namespace vrig {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr double negligible = 1e-9;

struct Running {
  const Job* job;
  double alone, left = alone; ///< Seconds on idle engines: for all of it, and for what remains.
  double pace = 0;            ///< The fraction of that speed that it has now.
  double next_pace = 0, most = 1;
  std::condition_variable pace_changed;
};

struct Sharing {
  std::list<Running> jobs; ///< In the order in which they are served.
  Time updated;

  void catch_up() {
    const Time now = Clock::now();
    for (Running& running : jobs)
      running.left -= running.pace * Seconds(now - updated).count();
    updated = now;
  }

  /// The SMs go to the jobs in order. Links carry the packets of all jobs in turn, so every pace
  /// rises evenly until its job has all that it can use or one of its links is full.
  void divide_engines() {
    std::map<const Engine*, double> taken;
    std::vector<Running*> rising;
    for (Running& running : jobs) {
      running.next_pace = 0;
      running.most = 1;
      if (const Demand sms = running.job->sms; sms.seconds > 0) {
        running.most = std::min(1.0, (1 - taken[sms.engine]) * running.alone / sms.seconds);
        taken[sms.engine] += running.most * sms.seconds / running.alone;
      }
      if (running.most > negligible) rising.push_back(&running);
    }
    while (!rising.empty()) {
      std::map<const Engine*, double> load;
      double rise = 1;
      for (const Running* running : rising) {
        rise = std::min(rise, running->most - running->next_pace);
        for (const auto [link, seconds] : running->job->links)
          load[link] += seconds / running->alone;
      }
      for (const auto& [link, amount] : load)
        rise = std::min(rise, (1 - taken[link]) / amount);
      for (const auto& [link, amount] : load)
        taken[link] += rise * amount;
      const auto is_full = [&](Demand demand) { return taken[demand.engine] > 1 - negligible; };
      std::erase_if(rising, [&](Running* running) {
        running->next_pace += rise;
        return running->next_pace > running->most - negligible ||
               std::ranges::any_of(running->job->links, is_full);
      });
    }
    for (Running& running : jobs)
      if (std::exchange(running.pace, running.next_pace) != running.next_pace)
        running.pace_changed.notify_one();
  }

  /// Blocks are not interrupted, so a kernel waits for one of those that it overtakes to end.
  double overtaking_seconds(const Job& job) const {
    double longest = 0;
    for (const Running& other : jobs)
      if (other.job->priority > job.priority && other.job->sms.engine == job.sms.engine)
        longest = std::max(longest, std::min(other.left, other.job->block_seconds / 2));
    return longest;
  }
};

Time after(Time start, double seconds) {
  return start + std::chrono::ceil<Clock::duration>(Seconds(seconds));
}

Time share(Lock& lock, const Job& job, double alone) {
  Sharing& all = immortal<Sharing>();
  sleep_until(lock, Clock::now() + job.latency);
  if (alone <= 0) return Clock::now();
  all.catch_up();
  sleep_until(lock, after(Clock::now(), all.overtaking_seconds(job)));

  all.catch_up();
  const auto goes_later = [&](const Running& other) { return other.job->priority > job.priority; };
  const auto self = all.jobs.emplace(std::ranges::find_if(all.jobs, goes_later), &job, alone);
  all.divide_engines();
  for (; self->left > 1e-10; all.catch_up()) {
    if (self->pace == 0) {
      self->pace_changed.wait(lock);
    } else {
      self->pace_changed.wait_until(lock, after(Clock::now(), self->left / self->pace));
    }
  }
  all.jobs.erase(self);
  all.divide_engines();
  return Clock::now();
}

Time reserve(Job job, double alone, Time ready) {
  if (job.sms.engine) job.links.push_back(job.sms);
  for (const Demand& demand : job.links)
    ready = std::max(ready, demand.engine->free_at);
  for (const Demand& demand : job.links)
    demand.engine->free_at = after(ready, demand.seconds);
  return after(ready, alone);
}

} // namespace

Time occupy(Lock& lock, Job job, Time ready) {
  const Spec& spec = rig().spec;
  if (!spec.paced) return ready;
  std::vector<Demand> merged;
  for (const auto [engine, seconds] : job.links) {
    if (seconds <= 0) continue;
    auto same = std::ranges::find(merged, engine, &Demand::engine);
    if (same == merged.end()) same = merged.insert(same, {engine, 0});
    same->seconds += seconds * spec.scale;
  }
  job.links = std::move(merged);
  job.sms.seconds *= spec.scale;
  job.block_seconds *= spec.scale;
  double alone = std::max(job.least_seconds * spec.scale, job.sms.seconds);
  for (const Demand& demand : job.links)
    alone = std::max(alone, demand.seconds);
  if (!spec.simulated) return reserve(job, alone, ready);
  sleep_until(lock, ready);
  return share(lock, job, alone);
}

void sleep_until(Lock& lock, Time time) {
  if (time <= Clock::now()) return;
  const Unlocked unlocked(lock);
  std::this_thread::sleep_until(time);
}

} // namespace vrig
