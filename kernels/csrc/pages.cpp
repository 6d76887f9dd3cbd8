#include "pages.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <new>

// The checked build tells AddressSanitizer where each allocation ends, leaves no slack after it, and does
// without Linux's huge pages, as other systems must.
#ifdef LORIKEET_CHECKED
#include <sanitizer/asan_interface.h>
constexpr bool kExactSizes = true;
#else
constexpr bool kExactSizes = false;
#endif

namespace lorikeet {

constexpr size_t kHugePage = size_t{2} << 20;

Pages::Pages(size_t bytes) : size_(bytes), mapping_size_(bytes + 2 * kHugePage) {
  mapping_ =
      mmap(nullptr, mapping_size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  char* start = static_cast<char*>(mapping_);
  data_ = start + (kHugePage - reinterpret_cast<uintptr_t>(start) % kHugePage);
#if defined(LORIKEET_CHECKED)
  ASAN_POISON_MEMORY_REGION(start, data_ - start);
  ASAN_POISON_MEMORY_REGION(data_ + size_, start + mapping_size_ - (data_ + size_));
#elif defined(MADV_HUGEPAGE)
  // Only whole huge pages, or a small adapter would take more than its share of the pool.
  size_t whole = size_ / kHugePage * kHugePage;
  madvise(data_, whole, MADV_HUGEPAGE);
  madvise(data_ + whole, start + mapping_size_ - (data_ + whole), MADV_NOHUGEPAGE);
#endif
}

Pages::~Pages() {
#ifdef LORIKEET_CHECKED
  ASAN_UNPOISON_MEMORY_REGION(mapping_, mapping_size_);
#endif
  munmap(mapping_, mapping_size_);
}

#ifdef SCHED_IDLE
constexpr size_t kSmallPage = 4096, kMostAhead = size_t{64} << 20, kStop = SIZE_MAX;

PageToucher::~PageToucher() {
  if (!thread_.joinable()) return;
  used_ = kStop;
  used_.notify_one();
  thread_.join();
}

void PageToucher::follow(size_t end) {
  size_t used = end / kHugePage * kHugePage;
  if (used == 0 || used + kHugePage >= pages_.size() || used_.exchange(used) == used) return;
  if (!thread_.joinable()) thread_ = std::thread(&PageToucher::serve, this);
  used_.notify_one();
}

void PageToucher::serve() {
  sched_param priority{};
  if (sched_setscheduler(0, SCHED_IDLE, &priority)) return;
  for (size_t first = 0, end = 0, used; (used = used_) != kStop;) {  // it has touched from `first` to `end`
    if (used < first || used > end) first = end = used;
    // It never takes more memory than is in use already.
    if (end >= std::min(used + std::min(used, kMostAhead), pages_.size())) {
      used_.wait(used);
      continue;
    }
    // An atomic write that changes nothing, since a step may be writing here too.
    __atomic_fetch_or(static_cast<volatile char*>(pages_.data() + end), 0, __ATOMIC_RELAXED);
    end += kSmallPage;
  }
}
#else
PageToucher::~PageToucher() = default;
void PageToucher::follow(size_t) {}
#endif

char* Scratch::reserve(size_t bytes) {
  if (!pages_ || pages_->size() < bytes || (kExactSizes && pages_->size() != bytes)) {
    pages_ = std::make_shared<Pages>(kExactSizes ? bytes : std::max(std::bit_ceil(bytes), kHugePage));
  }
  return pages_->data();
}

std::shared_ptr<char> Arena::take(size_t bytes) {
  std::lock_guard lock(mutex_);
  if (!run_ || used_ + bytes > run_->size()) {
    run_ = std::make_shared<Pages>(kExactSizes ? bytes : std::max(bytes, run_bytes_));
    used_ = 0;
  }
  std::shared_ptr<char> piece(run_, run_->data() + used_);
  used_ += bytes;
  taken_ += bytes;
  return piece;
}

}  // namespace lorikeet
