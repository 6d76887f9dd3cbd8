// The work-stealing thread pool that runs an op's tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "layout.h"

namespace lorikeet {

// Each thread takes tasks from the front of its own range, so it can prefetch for task + 1, and then
// from the back of the others'. A job ends when its tasks are done, not when every thread has seen it,
// so a thread that lost its core to the router holds nobody up unless it is inside a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const;

  // Calls work(task, thread) for every task in [0, count). One caller at a time; it is thread 0.
  template <class Work>
  LORIKEET_INLINE void for_each(int count, const Work& work) {
    run(count, &work, [](const void* context, int task, int thread) {
      (*static_cast<const Work*>(context))(task, thread);
    });
  }

 private:
  using Function = void (*)(const void* context, int task, int thread);

  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // the first task in the low half, the end in the high half
  };

  // Spins briefly, then sleeps: an idle server uses no CPU, and a waiter gives its core to the router.
  struct alignas(128) Signal {
    template <class Ready>
    void wait(const Ready& ready);
    void wake();

    std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable condition;
  };

  void run(int count, const void* context, Function function);
  void serve(int thread);
  void drain(int thread);

  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  Function function_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<uint64_t> job_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  Signal started_, finished_;
};

}  // namespace lorikeet
