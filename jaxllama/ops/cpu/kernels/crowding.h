// Decides how many of the pool's threads to use.
//
// A worker that shares its core with another process loses it for milliseconds in the middle of a
// task, and the whole job waits. Fewer threads are then faster.
#pragma once

#include <algorithm>
#include <chrono>

namespace jaxllama {

class Crowding {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Crowding(int most) : most_(most), threads_(most) {}

  int threads() const { return threads_; }

  // Notes a job, which the caller ended by waiting `wait` for the others' last tasks.
  void Note(Clock::time_point now, Clock::duration wait, Clock::duration usual_task) {
    if (now - window_start_ > kWindow) StartWindow(now);
    if (wait > kShortestStall + 2 * usual_task) {
      ++stalls_;
      stalled_ += wait;
    }
    // One long stall may be a passing event, such as the host pausing a virtual machine.
    if (stalls_ >= 3 && stalled_ > kWindow / 8) {
      rest_ = now - changed_ < 4 * kWindow ? std::min(2 * rest_, kLongestRest) : kWindow;
      Change(now, -Step());
    } else if (threads_ < most_ && now - changed_ > rest_) {
      Change(now, Step());
    }
  }

 private:
  static constexpr Clock::duration kWindow = std::chrono::milliseconds(100);
  static constexpr Clock::duration kShortestStall = std::chrono::microseconds(500);
  static constexpr Clock::duration kLongestRest = std::chrono::seconds(2);

  int Step() const { return std::max(1, threads_ / 8); }

  void Change(Clock::time_point now, int by) {
    threads_ = std::clamp(threads_ + by, 1, most_);
    changed_ = now;
    StartWindow(now);
  }

  void StartWindow(Clock::time_point now) {
    window_start_ = now;
    stalls_ = 0;
    stalled_ = {};
  }

  const int most_;
  int threads_, stalls_ = 0;
  Clock::duration stalled_ = {}, rest_ = kWindow;  // the second passes before more are tried
  Clock::time_point window_start_, changed_;
};

}  // namespace jaxllama
