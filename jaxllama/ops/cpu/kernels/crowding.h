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
    // A virtual machine's host takes cores away too, but in bursts, and from any number of threads.
    crowded_windows_ = window_.IsCrowded(1.0 * Step() / threads_) ? crowded_windows_ + 1 : 0;
    if (crowded_windows_ == kPatience) {
      const bool again = now - changed_ < (kPatience + 2) * kWindow;
      rest_ = again ? std::min(4 * rest_, kLongestRest) : 3 * kWindow;
      Change(now, -Step());
    } else if (threads_ < most_ && now - changed_ > rest_) {
      Change(now, Step());
    }
    window_ = {now};
  }

 private:
  static constexpr Seconds kWindow{0.05}, kShortestStall{0.0005}, kLongestRest{3};
  static constexpr int kPatience = 3;  // windows in a row

  struct Window {
    Clock::time_point start;
    Seconds stalled = {};
    int shared_jobs = 0;
    double help = 0;  // 1 for each of those in which the workers did their share

    void Add(const Job& job, int threads) {
      const Seconds task = job.work / std::max<int64_t>(job.own_tasks, 1);
      if (job.wait > kShortestStall + 2 * task) stalled += job.wait;
      // Smaller jobs may rightly be over before a worker arrives.
      if (threads > 1 && job.tasks >= 4 * threads && job.work > kShortestStall / 16) {
        ++shared_jobs;
        help += (job.tasks - job.own_tasks) / (job.tasks * (1 - 1.0 / threads));
      }
    }

    // Stalls must cost more than the share of the threads that would rest.
    bool IsCrowded(double share) const {
      return stalled > share * kWindow || (shared_jobs >= 4 && help < shared_jobs / 2.0);
    }
  };

  int Step() const { return std::max(1, threads_ / 8); }

  void Change(Clock::time_point now, int by) {
    threads_ = std::clamp(threads_ + by, 1, most_);
    crowded_windows_ = 0;
    changed_ = now;
  }

  const int most_;
  int threads_, crowded_windows_ = 0;
  Window window_ = {};
  Seconds rest_ = kWindow;  // that passes before more threads are tried
  Clock::time_point changed_;
};

}  // namespace jaxllama
