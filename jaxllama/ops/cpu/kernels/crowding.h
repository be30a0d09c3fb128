// Decides how many of the pool's threads to use.
//
// A worker that shares its core with another process loses it for milliseconds at a time. In the
// middle of a task, that makes the whole job wait. Between tasks, it leaves the work to the others,
// while the system counts it as busy and finds no free core for them. Fewer are then faster.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace jaxllama {

class Crowding {
 public:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  // As its caller saw it.
  struct Job {
    int64_t tasks, own_tasks;
    Seconds work, wait;  // on its own tasks, and then for the others' last ones
  };

  explicit Crowding(int most) : most_(most), threads_(most) {}

  int threads() const { return threads_; }

  void Note(Clock::time_point now, const Job& job) {
    window_.Add(job, threads_);
    if (now - window_.start < kWindow) return;
    if (window_.IsCrowded()) {
      rest_ = now - changed_ < 4 * kWindow ? std::min(2 * rest_, kLongestRest) : 4 * kWindow;
      Change(now, -1);
    } else if (threads_ < most_ && now - changed_ > rest_) {
      Change(now, 1);
    }
    window_ = {now};
  }

 private:
  static constexpr Seconds kWindow{0.06}, kShortestStall{0.0005}, kLongestRest{2};

  struct Window {
    Clock::time_point start;
    int stalls = 0;
    Seconds stalled = {};
    int shared_jobs = 0;
    double help = 0;  // 1 for each of those in which the workers did their share

    void Add(const Job& job, int threads) {
      const Seconds task = job.work / std::max<int64_t>(job.own_tasks, 1);
      if (job.wait > kShortestStall + 2 * task) {
        ++stalls;
        stalled += job.wait;
      }
      // Smaller jobs may rightly be over before a worker arrives.
      if (threads > 1 && job.tasks >= 4 * threads && job.work > kShortestStall / 16) {
        ++shared_jobs;
        help += (job.tasks - job.own_tasks) / (job.tasks * (1 - 1.0 / threads));
      }
    }

    // One long stall may be a passing event, such as the host pausing a virtual machine.
    bool IsCrowded() const {
      const bool stalling = stalls >= 3 && stalled > kWindow / 6;
      return stalling || (shared_jobs >= 8 && help < shared_jobs / 2.0);
    }
  };

  void Change(Clock::time_point now, int direction) {
    threads_ = std::clamp(threads_ + direction * std::max(1, threads_ / 8), 1, most_);
    changed_ = now;
  }

  const int most_;
  int threads_;
  Window window_ = {};
  Seconds rest_ = kWindow;  // that passes before more threads are tried
  Clock::time_point changed_;
};

}  // namespace jaxllama
