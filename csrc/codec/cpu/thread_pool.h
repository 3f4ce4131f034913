// A fork-join pool whose threads sleep between calls.
//
// torch's own pool would not do: torchrun sets it to one thread, and backward is using it.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace cgx::cpu {

class ThreadPool {
 public:
  // `size` includes the caller of run(). The other threads start when first needed.
  explicit ThreadPool(int size);
  ~ThreadPool();

  int size() const { return size_; }

  // Returns after task(0) to task(count - 1), which must not throw. One caller at a time.
  void run(int count, const std::function<void(int)>& task);

 private:
  void serve();
  void take_tasks(std::unique_lock<std::mutex>& lock);

  const int size_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  const std::function<void(int)>* task_ = nullptr;
  int unclaimed_ = 0;
  int unfinished_ = 0;
  bool stopping_ = false;
};

}  // namespace cgx::cpu
