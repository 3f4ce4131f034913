#include "codec/cpu/thread_pool.h"

#include <stdexcept>
#include <string>

namespace cgx::cpu {

ThreadPool::ThreadPool(int size) : size_(size) {
  if (size < 1) {
    throw std::invalid_argument("threads=" + std::to_string(size) + ": expected 1 or more");
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(int count, const std::function<void(int)>& task) {
  if (count == 1) return task(0);
  while (static_cast<int>(threads_.size()) + 1 < size_) threads_.emplace_back([this] { serve(); });
  std::unique_lock lock(mutex_);
  task_ = &task;
  unclaimed_ = unfinished_ = count;
  posted_.notify_all();
  take_tasks(lock);
  finished_.wait(lock, [&] { return unfinished_ == 0; });
}

void ThreadPool::serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    posted_.wait(lock, [&] { return stopping_ || unclaimed_ > 0; });
    take_tasks(lock);
  }
}

void ThreadPool::take_tasks(std::unique_lock<std::mutex>& lock) {
  while (unclaimed_ > 0) {
    const int index = --unclaimed_;
    lock.unlock();
    (*task_)(index);
    lock.lock();
    if (--unfinished_ == 0) finished_.notify_one();
  }
}

}  // namespace cgx::cpu
