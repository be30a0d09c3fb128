#include "threads.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "crowding.h"

namespace jaxllama {
namespace {

using Clock = Crowding::Clock;

// Longer than the gap between two decode steps, and short enough that an idle process sleeps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Spins briefly, then yields, so that Python and XLA's threads get a core when they need one.
void Relax(int spins) {
  if (spins > 200) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// The tasks [begin, end) in one word. Their owner takes from the front and others from the back.
struct alignas(64) Range {
  std::atomic<uint64_t> bounds{0};

  int64_t Take(bool front) {
    uint64_t seen = bounds.load();
    for (;;) {
      const uint64_t begin = seen >> 32, end = seen & 0xffffffff;
      if (begin >= end) return -1;
      if (bounds.compare_exchange_weak(seen, front ? seen + (1ull << 32) : seen - 1)) {
        return front ? begin : end - 1;
      }
    }
  }
};

class Pool {
 public:
  explicit Pool(int threads) : ranges_(threads), crowding_(threads), active_(threads) {
    for (int self = 1; self < threads; ++self) std::thread([this, self] { Serve(self); }).detach();
  }

  bool TryRun(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    std::unique_lock<std::mutex> caller(caller_, std::try_to_lock);
    if (!caller) return false;
    task_ = task;
    context_ = context;
    unfinished_ = count;
    const uint64_t threads = active_;
    const auto began = Clock::now();
    for (uint64_t i = 0; i < threads; ++i) {
      ranges_[i].bounds = (count * i / threads) << 32 | count * (i + 1) / threads;
    }
    ++jobs_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    // The caller waits only for tasks that were taken, never for a worker that is not running.
    const int64_t done = Work(0);
    const auto own_end = Clock::now();
    int spins = 0;
    for (; unfinished_ > 0; ++spins) Relax(spins);
    const auto end = spins ? Clock::now() : own_end;
    crowding_.Note(end, {count, done, own_end - began, end - own_end});
    if (crowding_.threads() != active_) {
      std::lock_guard<std::mutex> lock(sleep_);
      active_ = crowding_.threads();
      recall_.notify_all();
    }
    return true;
  }

 private:
  int64_t Work(size_t self) {
    int64_t done = 0;
    for (size_t i = 0; i < ranges_.size(); ++i) {
      Range& range = ranges_[(self + i) % ranges_.size()];
      for (int64_t index; (index = range.Take(i == 0)) >= 0; ++done) task_(context_, index);
    }
    if (done) unfinished_ -= done;
    return done;
  }

  void Serve(int self) {
    for (uint64_t seen = 0;;) {
      if (self >= active_) {
        std::unique_lock<std::mutex> lock(sleep_);
        recall_.wait(lock, [&] { return self < active_; });
      }
      const auto deadline = Clock::now() + kSpinTime;
      for (int spins = 0; jobs_ == seen; ++spins) {
        Relax(spins);
        if (spins % 64 == 63 && Clock::now() > deadline) {
          std::unique_lock<std::mutex> lock(sleep_);
          ++sleepers_;
          wake_.wait(lock, [&] { return jobs_ != seen; });
          --sleepers_;
        }
      }
      seen = jobs_;
      Work(self);
    }
  }

  std::vector<Range> ranges_;
  Crowding crowding_;
  alignas(64) std::atomic<int> active_;  // the threads that take part, the caller among them
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<uint64_t> jobs_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex caller_, sleep_;
  std::condition_variable wake_, recall_;
};

std::atomic<int> thread_count{1};

}  // namespace

void SetThreadCount(int count) { thread_count = count; }
int ThreadCount() { return thread_count; }

void RunTasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  static Pool* pool = new Pool(thread_count);  // never destroyed: its threads outlive main
  if (count > 1 && pool->TryRun(count, task, context)) return;
  for (int64_t i = 0; i < count; ++i) task(context, i);
}

}  // namespace jaxllama
