#include "thread_pool.h"

#include <chrono>
#include <stdexcept>

namespace lorikeet {
namespace {

// Longer than the gaps between the ops of a step, shorter than the gap between two steps.
constexpr std::chrono::microseconds kSpin{100};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes one task off a range, or returns -1.
int claim(std::atomic<uint64_t>& bounds, bool from_front) {
  uint64_t seen = bounds.load();
  while (true) {
    uint32_t first = seen, end = seen >> 32;
    if (first >= end) return -1;
    uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (bounds.compare_exchange_weak(seen, rest)) return from_front ? first : end - 1;
  }
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(const Ready& ready) {
  if (ready()) return;
  auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 32; i++) {
      if (ready()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex);
  sleepers++;
  condition.wait(lock, ready);
  sleepers--;
}

void ThreadPool::Signal::wake() {
  if (sleepers == 0) return;
  // Taking the lock waits out a sleeper that has checked its condition but isn't asleep yet.
  std::unique_lock(mutex).unlock();
  condition.notify_all();
}

ThreadPool::ThreadPool(int threads) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  ranges_ = std::vector<Range>(threads);
  for (int thread = 1; thread < threads; thread++) workers_.emplace_back(&ThreadPool::serve, this, thread);
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  job_++;
  started_.wake();
  for (std::thread& worker : workers_) worker.join();
}

int ThreadPool::size() const { return ranges_.size(); }

void ThreadPool::run(int count, const void* context, Function function) {
  if (count <= 1 || workers_.empty()) {
    for (int task = 0; task < count; task++) function(context, task, 0);
    return;
  }
  function_ = function;
  context_ = context;
  unfinished_ = count;
  uint64_t threads = size();
  for (uint64_t thread = 0; thread < threads; thread++) {
    uint64_t first = count * thread / threads, end = count * (thread + 1) / threads;
    ranges_[thread].bounds = end << 32 | first;
  }
  job_++;
  started_.wake();
  drain(0);
  finished_.wait([&] { return unfinished_ == 0; });
}

void ThreadPool::serve(int thread) {
  uint64_t seen = 0;
  while (!stopping_) {
    started_.wait([&] { return job_ != seen || stopping_; });
    seen = job_;
    drain(thread);
  }
}

// A late thread may claim from a newer job than the one that woke it. That is safe: the function is read
// after the claim, and no job is replaced while one of its tasks is uncounted.
void ThreadPool::drain(int thread) {
  int done = 0, threads = size();
  for (int offset = 0; offset < threads; offset++) {
    std::atomic<uint64_t>& bounds = ranges_[(thread + offset) % threads].bounds;
    for (int task; (task = claim(bounds, offset == 0)) >= 0; done++) function_(context_, task, thread);
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.wake();
}

}  // namespace lorikeet
