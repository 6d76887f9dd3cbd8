// Samples one row's token: penalties, temperature, top-k, top-p, then one uniform draw.
#pragma once

#include "../ops.h"
#include "vector.h"

namespace lorikeet::LORIKEET_ISA {

class Sampler {
 public:
  Sampler(const float* logits, int vocab, char* scratch)
      : logits_(logits),
        vocab_(vocab),
        width_(padded(vocab)),
        scores_(reinterpret_cast<float*>(scratch)),
        counts_(reinterpret_cast<int32_t*>(scores_ + width_)) {}

  void sample(const SamplingMetadata& params, SamplerOutput& output) {
    __builtin_memcpy(scores_, logits_, vocab_ * sizeof(float));
    for (int i = vocab_; i < width_; i++) scores_[i] = -kInfinity;
    float max = max_score();
    float log_total = __builtin_logf(total([&](Floats scores) { return exp(scores - max); }));
    if (!__builtin_isfinite(max + log_total)) {
      output.token = -1;
      return;
    }
    auto logprob = [&](int token) { return logits_[token] - max - log_total; };
    find_top(params.top_n, output.top_ids);
    for (int i = 0; i < params.top_n; i++) output.top_logprobs[i] = logprob(output.top_ids[i]);

    float best = max;
    if (params.history.size > 0) {
      penalize(params);
      best = max_score();
    }
    output.token = params.temperature > 0 ? draw(params, best) : first_with(best);
    output.logprob = logprob(output.token);
  }

 private:
  static constexpr int kRun = 256;  // scores summed in float32 before the sum goes on in float64

  float max_score() const {
    Floats max = splat(-kInfinity);
    for (int i = 0; i < width_; i += kLanes) max = maximum(load(scores_ + i), max);
    return max_of(max);
  }

  int first_with(float max) const {
    int token = 0;
    while (token + kRun < width_) {
      Floats run_max = splat(-kInfinity);
      for (int i = 0; i < kRun; i += kLanes) run_max = maximum(load(scores_ + token + i), run_max);
      if (max_of(run_max) == max) break;
      token += kRun;
    }
    while (token + 1 < vocab_ && scores_[token] != max) token++;
    return token;
  }

  template <class Term>
  LORIKEET_INLINE float run_total(int first, const Term& term) const {
    Floats sum{};
    for (int i = first; i < lesser(first + kRun, width_); i += kLanes) sum += term(load(scores_ + i));
    return sum_of(sum);
  }

  template <class Term>
  LORIKEET_INLINE double total(const Term& term) const {
    double sum = 0;
    for (int first = 0; first < width_; first += kRun) sum += run_total(first, term);
    return sum;
  }

  // The `count` likeliest tokens, by insertion. Of equals, the lower id comes first.
  void find_top(int count, int32_t* ids) const {
    for (int token = 0, held = 0; count > 0 && token < vocab_; token++) {
      if (held == count && scores_[token] <= scores_[ids[count - 1]]) continue;
      int slot = held < count ? held++ : count - 1;
      for (; slot > 0 && scores_[ids[slot - 1]] < scores_[token]; slot--) ids[slot] = ids[slot - 1];
      ids[slot] = token;
    }
  }

  void penalize(const SamplingMetadata& params) {
    constexpr int32_t kDone = -1;
    constexpr float kLimit = 1e38f;  // an extreme penalty must not make a score infinite
    auto limited = [](float score) { return score > kLimit ? kLimit : score < -kLimit ? -kLimit : score; };
    for (int32_t token : params.history) counts_[token] = 0;
    for (int i = params.counted_from; i < params.history.size; i++) counts_[params.history[i]]++;
    for (int32_t token : params.history) {
      float score = scores_[token];
      if (counts_[token] == kDone || score == -kInfinity) continue;  // a masked token stays masked
      score = limited(score < 0 ? score * params.repetition_penalty : score / params.repetition_penalty);
      if (counts_[token] > 0) score -= params.frequency_penalty * counts_[token] + params.presence_penalty;
      scores_[token] = limited(score);
      counts_[token] = kDone;
    }
  }

  // Maps a float's bits to an integer that is ordered as the floats are, and back.
  static LORIKEET_INLINE int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

  // The highest cut-off in [lowest, highest] at which `enough` holds. Bisecting the bits finds it exactly
  // in at most 32 passes, and nothing is sorted.
  template <class Enough>
  static LORIKEET_INLINE float highest_cutoff(float lowest, float highest, const Enough& enough) {
    auto value = [](int64_t rank) { return __builtin_bit_cast(float, ordered(rank)); };
    int64_t low = ordered(__builtin_bit_cast(int32_t, lowest)),
            high = ordered(__builtin_bit_cast(int32_t, highest));
    while (low < high) {
      int64_t middle = high - (high - low) / 2;
      if (enough(value(middle))) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return value(low);
  }

  // Replaces each score by its mass relative to the best, or by 0 if it isn't among the top k.
  void weigh(const SamplingMetadata& params, float best) {
    float lowest = -__FLT_MAX__;
    if (params.top_k > 0) {
      lowest = highest_cutoff(lowest, best, [&](float candidate) {
        return total([&](Floats scores) { return scores >= candidate ? splat(1) : Floats{}; }) >=
               params.top_k;
      });
    }
    for (int i = 0; i < width_; i += kLanes) {
      Floats scores = load(scores_ + i);
      store(scores_ + i, scores >= lowest ? exp((scores - best) / params.temperature) : Floats{});
    }
  }

  // Walks the kept tokens in the order of their ids, until their mass passes the draw.
  int draw(const SamplingMetadata& params, float best) {
    int likeliest = first_with(best);
    weigh(params, best);
    auto kept = [](float cutoff) { return [=](Floats mass) { return mass >= cutoff ? mass : Floats{}; }; };
    float cutoff = __FLT_MIN__;
    if (params.top_p < 1) {
      double wanted = params.top_p * total(kept(cutoff));
      cutoff = highest_cutoff(cutoff, 1, [&](float candidate) { return total(kept(candidate)) >= wanted; });
    }

    double remaining = params.draw * total(kept(cutoff));
    for (int first = 0; first < width_; first += kRun) {
      float mass = run_total(first, kept(cutoff));
      if (remaining >= mass) {
        remaining -= mass;
        continue;
      }
      int last_kept = likeliest;
      for (int token = first; token < lesser(first + kRun, vocab_) && remaining >= 0; token++) {
        if (scores_[token] < cutoff) continue;
        last_kept = token;
        remaining -= scores_[token];
      }
      return last_kept;
    }
    return likeliest;  // the draw was within rounding of 1
  }

  const float* logits_;
  int vocab_, width_;
  float* scores_;
  int32_t* counts_;
};

}  // namespace lorikeet::LORIKEET_ISA
