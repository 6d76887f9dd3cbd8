// Memory for weights, caches and activations.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <thread>

namespace lorikeet {

// Zeroed memory that costs nothing until it is touched, on huge pages where the system has them.
class Pages {
 public:
  explicit Pages(size_t bytes);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  char* data_;
  size_t size_;
  void* mapping_;
  size_t mapping_size_;
};

// Touches the pages just past those in use, on a thread that runs only while a core is idle. A step would
// otherwise wait for the system to zero each new page. It does nothing where there are no such threads.
class PageToucher {
 public:
  explicit PageToucher(const Pages& pages) : pages_(pages) {}
  ~PageToucher();

  // Says that the bytes before `end` are in use. One caller at a time.
  void follow(size_t end);

 private:
  void serve();

  const Pages& pages_;
  std::atomic<size_t> used_{0};  // in whole huge pages' bytes
  std::thread thread_;
};

// Working memory that grows to the largest size asked for. Growing loses its content.
class Scratch {
 public:
  char* reserve(size_t bytes);
  const std::shared_ptr<Pages>& pages() const { return pages_; }

 private:
  std::shared_ptr<Pages> pages_;
};

// Hands out neighbouring pieces of large runs of pages, so that small matrices get huge pages too.
class Arena {
 public:
  explicit Arena(size_t run_bytes) : run_bytes_(run_bytes) {}

  // The piece keeps its run alive. Packing releases the GIL, so several threads may call this at once.
  std::shared_ptr<char> take(size_t bytes);

  size_t taken() const { return taken_; }

 private:
  size_t run_bytes_;
  size_t used_ = 0, taken_ = 0;  // of this run, and of all
  std::mutex mutex_;
  std::shared_ptr<Pages> run_;
};

}  // namespace lorikeet
