// The most that this machine's cores can read and compute together, as one JSON object. limits.py builds it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

// Enough sums to keep every multiplier busy through an instruction's latency; AVX2 has 16 registers.
constexpr size_t kSums = kVectorBytes == 32 ? 12 : 24;
constexpr size_t kMemoryBytes = size_t{2} << 30;  // far beyond any cache
constexpr size_t kTaskBytes = size_t{8} << 20;
constexpr int kTries = 5;
constexpr std::chrono::milliseconds kLeastTime{700};  // a few short tries can all fall where a core is taken

using Vector = float __attribute__((vector_size(kVectorBytes)));

// The compiler must have the value in a register here, and knows nothing about it afterwards.
inline Vector hidden(Vector value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
  return value;
}

template <size_t kCount, class Body>
[[gnu::always_inline]] inline void unrolled(Body body) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (body(kIndex), ...);
  }(std::make_index_sequence<kCount>());
}

// Tasks a second in the best try, since a limit is what the machine does when nothing disturbs it.
template <class Task>
double pace(int threads, size_t tasks, Task task) {
  double best = 0;
  const auto until = std::chrono::steady_clock::now() + kLeastTime;
  for (int attempt = 0; attempt < kTries || std::chrono::steady_clock::now() < until; ++attempt) {
    std::atomic<size_t> next = 0;
    std::vector<std::thread> team;
    const auto began = std::chrono::steady_clock::now();
    for (int i = 0; i < threads; ++i) {
      team.emplace_back([&] {
        for (size_t mine; (mine = next++) < tasks;) task(mine);
      });
    }
    for (std::thread& thread : team) thread.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    best = std::max(best, tasks / took.count());
  }
  return best;
}

// In GB/s, with each thread reading at kStreams places at once.
template <size_t kStreams>
double bandwidth(int threads, const Vector* memory) {
  constexpr size_t kLength = kTaskBytes / kVectorBytes / kStreams;
  return 1e-9 * kTaskBytes * pace(threads, kMemoryBytes / kTaskBytes, [&](size_t task) {
           const Vector* start = memory + task * kStreams * kLength;
           for (size_t i = 0; i < kLength; ++i) {
             unrolled<kStreams>([&](size_t stream) { hidden(start[stream * kLength + i]); });
           }
         });
}

// In Gop/s, counting a multiplication and an addition for each of a vector's `products`.
// Sums go by value: GCC keeps an array on the stack if assembly names its elements, which halves the figure.
template <class MultiplyAdd>
double arithmetic(int threads, size_t products, MultiplyAdd multiply_add) {
  constexpr size_t kRounds = 1 << 18;
  return 2e-9 * products * kSums * kRounds *
         pace(threads, 64 * threads, [&](size_t) __attribute__((flatten)) {
           Vector sums[kSums], factor = hidden(Vector{} + 0.001f);
           unrolled<kSums>([&](size_t i) { sums[i] = hidden(factor); });
           for (size_t round = 0; round < kRounds; ++round) {
             unrolled<kSums>([&](size_t i) { sums[i] = multiply_add(sums[i], factor); });
           }
           unrolled<kSums>([&](size_t i) { hidden(sums[i]); });
         });
}

#if defined(__AVX512BF16__)
#define BFLOAT16_STEP asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x))
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define BFLOAT16_STEP asm volatile("bfdot %0.4s, %1.8h, %1.8h" : "+w"(sum) : "w"(x))
#endif

#if defined(__AVX512VNNI__)
#define INT8_STEP asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x))
#elif defined(__AVXVNNI__)
#define INT8_STEP asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x))
#elif defined(__AVX2__)
#define INT8_STEP                                                              \
  Vector pairs;                                                                \
  asm volatile("vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" \
               : "+v"(sum), "=&v"(pairs)                                       \
               : "v"(x))
#elif defined(__ARM_FEATURE_DOTPROD)
#define INT8_STEP asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(x))
#endif

#if defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__linux__)
#define TILE_STEPS(name)                                                                                   \
  asm volatile(name " %tmm6, %tmm4, %tmm0;" name " %tmm7, %tmm4, %tmm1;" name " %tmm6, %tmm5, %tmm2;" name \
                    " %tmm7, %tmm5, %tmm3")

// In Gop/s, for AMX's products of 16 by 16 sums of `depth` inputs each. It is 0 if Linux doesn't allow them.
double tile_arithmetic(int threads, size_t depth) {
  constexpr size_t kRounds = 1 << 14;
  if (syscall(158, 0x1023, 18)) return 0;  // arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
  alignas(64) unsigned char shapes[64] = {1};
  for (int tile = 0; tile < 8; ++tile) shapes[16 + 2 * tile] = 64, shapes[48 + tile] = 16;
  return 2e-9 * 16 * 16 * depth * 4 * kRounds * pace(threads, 64 * threads, [&](size_t) {
           asm volatile("ldtilecfg %0" : : "m"(shapes));
           for (size_t round = 0; round < kRounds; ++round) {
             if (depth == 32) TILE_STEPS("tdpbf16ps");
             if (depth == 64) TILE_STEPS("tdpbssd");
           }
         });
}
#else
[[maybe_unused]] double tile_arithmetic(int, size_t) { return 0; }
#endif

}  // namespace

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  void* bytes = std::aligned_alloc(size_t{2} << 20, kMemoryBytes);
  if (!bytes) return std::perror("2 GiB to read"), 1;
#ifdef MADV_HUGEPAGE
  madvise(bytes, kMemoryBytes, MADV_HUGEPAGE);
#endif
  std::memset(bytes, 1, kMemoryBytes);  // or all its pages would be the one page of zeros
  const auto* memory = static_cast<const Vector*>(bytes);
  const double read =
      std::max({bandwidth<1>(threads, memory), bandwidth<2>(threads, memory), bandwidth<4>(threads, memory)});
  std::printf("{\"read GB/s\": %g", read);

  const auto float32 = [](Vector sum, Vector x) { return sum * x + x; };
  std::printf(", \"float32 Gop/s\": %g", arithmetic(threads, kVectorBytes / 4, float32));
#ifdef BFLOAT16_STEP
  const auto bfloat16 = [](Vector sum, Vector x) {
    BFLOAT16_STEP;
    return sum;
  };
  std::printf(", \"bfloat16 Gop/s\": %g",
              std::max(arithmetic(threads, kVectorBytes / 2, bfloat16), tile_arithmetic(threads, 32)));
#endif
#ifdef INT8_STEP
  const auto int8 = [](Vector sum, Vector x) {
    INT8_STEP;
    return sum;
  };
  std::printf(", \"int8 Gop/s\": %g",
              std::max(arithmetic(threads, kVectorBytes, int8), tile_arithmetic(threads, 64)));
#endif
  std::printf("}\n");
  std::free(bytes);
}
