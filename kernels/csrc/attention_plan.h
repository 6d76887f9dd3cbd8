// Divides one layer's attention into tasks. The division changes no bit of the result.
#pragma once

#include <vector>

#include "ops.h"

namespace lorikeet {

struct AttentionPlan {
  // `group` is the query heads to a KV head. Unless `has_keys`, the cache is only read.
  AttentionPlan(const std::vector<Sequence>& sequences, const KvLayer& cache, int group, int window,
                bool has_keys, int threads);

  std::vector<AttentionTask> writes, queries, joins;  // see AttentionArgs
  int most_rows = 0;                                  // of a task
  size_t scratch_bytes;
};

}  // namespace lorikeet
