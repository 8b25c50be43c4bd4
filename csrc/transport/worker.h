// A thread that does one job at a time, for calls that may block.
#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

namespace horosign {

class Worker {
 public:
  Worker() : thread_([this] { run(); }) {}
  Worker(const Worker&) = delete;

  // Waits for the job in hand.
  ~Worker() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wakes_.notify_one();
    thread_.join();
  }

  // The job before must have ended. The future passes on what this one throws.
  template <typename Job>
  std::future<void> start(Job job) {
    std::packaged_task<void()> task(std::move(job));
    std::future<void> ended = task.get_future();
    {
      const std::lock_guard lock(mutex_);
      next_ = std::move(task);
    }
    wakes_.notify_one();
    return ended;
  }

 private:
  void run() {
    // Kept until the next job, so that its exception is not freed while the caller has just read
    // it. The C++ runtime orders those two where ThreadSanitizer cannot see it.
    std::packaged_task<void()> task;
    while (true) {
      std::unique_lock lock(mutex_);
      wakes_.wait(lock, [this] { return stopping_ || next_.valid(); });
      if (stopping_) return;
      task = std::move(next_);
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;  // Guards the next three.
  std::condition_variable wakes_;
  std::packaged_task<void()> next_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace horosign
