// The processor as the ops use it: one instruction set's kernels, and the threads that run them.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "ops.h"
#include "pages.h"
#include "thread_pool.h"

namespace lorikeet {

// The builds that this processor can run, fastest first.
std::vector<const Kernels*> runnable_kernels();

struct Machine {
  Machine(const std::string& variant, int threads);

  const Kernels& kernels;
  ThreadPool pool;
  Scratch scratch;
  Scratch expert_rows;  // what the experts' projections write
  std::mutex busy;      // the pool and the scratch serve one call at a time
};

}  // namespace lorikeet
