// Runs jobs in the background, in the order given, on no more threads than the process has cores.
#pragma once

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace jaxops {

class Pool {
 public:
  // `job` must not throw.
  void Submit(std::function<void()> job) {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(std::move(job));
    if (workers_ < Cores()) {
      std::thread(&Pool::Work, this).detach();
      ++workers_;
    }
  }

  // Drops the jobs that have not started, and waits for the others.
  void Cancel() {
    std::unique_lock lock(mutex_);
    waiting_.clear();
    idle_.wait(lock, [&] { return workers_ == 0; });
  }

 private:
  static unsigned Cores() {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
    return std::max(1u, std::thread::hardware_concurrency());
  }

  void Work() {
    std::unique_lock lock(mutex_);
    while (!waiting_.empty()) {
      const std::function<void()> job = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      job();
      lock.lock();
    }
    if (--workers_ == 0) idle_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable idle_;
  std::deque<std::function<void()>> waiting_;
  unsigned workers_ = 0;
};

}  // namespace jaxops
