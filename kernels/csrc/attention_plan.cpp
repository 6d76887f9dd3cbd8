#include "attention_plan.h"

#include <algorithm>

namespace lorikeet {
namespace {

constexpr int kFewestRows = 48;     // a whole number of register tiles for every instruction set
constexpr int kTasksPerThread = 8;  // with fewer, threads would wait long for the last

}  // namespace

AttentionPlan::AttentionPlan(const std::vector<Sequence>& sequences, const KvLayer& cache, int group,
                             int window, bool has_keys, int threads) {
  auto first_key = [&](int position) { return first_visible(position, window); };
  // Few rows wait for memory, and take about as long as 16.
  auto cost = [&](const Sequence& sequence, int rows) {
    return double(greater(rows, 16)) * (sequence.position + sequence.rows - first_key(sequence.position));
  };
  double total = 0;
  for (const Sequence& sequence : sequences) total += cost(sequence, sequence.rows * group) * cache.heads;
  double share = threads > 1 ? total / (threads * kTasksPerThread) : total;

  int partial_rows = 0;
  for (const Sequence& sequence : sequences) {
    int rows = sequence.rows * group, end = sequence.position + sequence.rows, each = kFewestRows;
    while (each < kMostQueryRows && cost(sequence, 2 * each) <= share) each *= 2;
    int first_split = first_key(sequence.position) / kSplitKeys, end_split = ceil_div(end, kSplitKeys);
    bool is_split = rows <= kFewestRows && end_split - first_split > 1 && cost(sequence, rows) > share;
    // A task that is alone with its head's pages writes them itself, when it has prefetched them.
    bool writes_itself = has_keys && rows <= each && !is_split;
    most_rows = greater(most_rows, lesser(rows, each));

    for (int head = 0; head < cache.heads; head++) {
      for (int at = sequence.position, count; has_keys && !writes_itself && at < end; at += count) {
        count = lesser(end - at, kBlockTokens - at % kBlockTokens);
        writes.push_back({&sequence, head, at - sequence.position, count});
      }
      for (int first = 0; first < rows; first += each) {
        int count = lesser(each, rows - first);
        AttentionTask task{&sequence,
                           head,
                           first,
                           count,
                           first_key(sequence.position + first / group),
                           sequence.position + ceil_div(first + count, group),
                           writes_itself};
        if (!is_split) {
          queries.push_back(task);
          continue;
        }
        task.partial_row = partial_rows;
        joins.push_back(task);
        for (int split = first_split; split < end_split; split++, partial_rows += count) {
          queries.push_back({&sequence, head, first, count, greater(task.first_key, split * kSplitKeys),
                             lesser(end, (split + 1) * kSplitKeys), false, partial_rows});
        }
      }
    }
  }
  scratch_bytes = threads * attention_scratch_bytes(cache.head_size, most_rows) +
                  size_t(partial_rows) * softmax_floats(cache.head_size) * sizeof(float);
}

}  // namespace lorikeet
