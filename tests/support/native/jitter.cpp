// Preloaded by `pytest --jitter`. It widens races: now and then a thread sleeps when it starts,
// after it has woken another or was woken, and before it sends. It needs glibc.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <memory>

namespace {

constexpr int kLongestMicroseconds = 160'000;

// It sleeps at its next unlock, since sleeping under the lock would keep the others out too.
thread_local bool is_due = false;

bool one_in(uint64_t odds) {
  thread_local uint64_t state = 0;
  state += std::chrono::steady_clock::now().time_since_epoch().count();
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (state >> 33) % odds == 0;
}

// Each doubling is half as likely, so short and long sleeps take the same time in all.
void nap() {
  const int error = errno;
  int time = kLongestMicroseconds >> 7;
  while (time < kLongestMicroseconds && one_in(2)) time *= 2;
  usleep(time);
  errno = error;
}

// Without a version, some processors get the condition variables of an older layout.
template <class Function>
Function* next(const char* name) {
  void* versioned = dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2");
  return reinterpret_cast<Function*>(versioned ? versioned : dlsym(RTLD_NEXT, name));
}

bool has_waiters(const pthread_cond_t* condition) { return condition->__data.__wrefs >> 3; }

}  // namespace

#define REAL(name) static const auto real = next<decltype(name)>(#name)

int pthread_cond_broadcast(pthread_cond_t* condition) noexcept {
  REAL(pthread_cond_broadcast);
  is_due |= has_waiters(condition) && one_in(3);
  return real(condition);
}

// Python hands over the GIL with this.
int pthread_cond_signal(pthread_cond_t* condition) noexcept {
  REAL(pthread_cond_signal);
  is_due |= has_waiters(condition) && one_in(8);
  return real(condition);
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  REAL(pthread_cond_wait);
  is_due |= one_in(6);
  return real(condition, mutex);
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  REAL(pthread_mutex_unlock);
  const int result = real(mutex);
  if (is_due) is_due = false, nap();
  return result;
}

ssize_t writev(int file, const iovec* parts, int count) {
  REAL(writev);
  if (one_in(40)) nap();
  return real(file, parts, count);
}

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*),
                   void* argument) noexcept {
  REAL(pthread_create);
  using Start = std::pair<decltype(run), void*>;
  const auto late = [](void* start) {
    const auto [run, argument] = *std::unique_ptr<Start>(static_cast<Start*>(start));
    if (one_in(2)) nap();
    return run(argument);
  };
  return real(thread, attributes, late, new Start(run, argument));
}
