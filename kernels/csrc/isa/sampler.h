// Samples one row's token: the steps of SamplingMetadata in interface.py, then one uniform draw.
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
        masses_(scores_ + width_),
        counts_(reinterpret_cast<int32_t*>(masses_)) {}

  void sample(const SamplingMetadata& params, SamplerOutput& output) {
    __builtin_memcpy(scores_, logits_, vocab_ * sizeof(float));
    for (int i = vocab_; i < width_; i++) scores_[i] = -kInfinity;
    float max = max_score();
    float log_total = __builtin_logf(total([&](int at) { return exp(scores(at) - max); }));
    output.token = kNotFinite;
    if (!__builtin_isfinite(max + log_total)) return;
    if (!params.processed_logprobs) find_top(params.top_n, output.top_ids);

    float best = edit(params) ? max_score() : max;
    output.token = kNoneAllowed;
    if (best == -kInfinity) return;
    bool greedy = !(params.temperature > 0);
    if (!greedy || params.green_list.data || params.processed_logprobs) {
      weigh(best, greedy ? 1 : params.temperature, greedy ? 0 : params.top_k);
      if (!greedy) truncate(params);
      if (params.green_list.data) watermark(params);
      best = 0;
    }
    output.token = greedy ? first_with(best) : draw(params.draw);

    if (params.processed_logprobs) {
      find_top(params.top_n, output.top_ids);
      log_total = __builtin_logf(total_mass());
    }
    auto logprob = [&](int token) {
      return (params.processed_logprobs ? scores_[token] : logits_[token] - max) - log_total;
    };
    output.logprob = logprob(output.token);
    for (int i = 0; i < params.top_n; i++) output.top_logprobs[i] = logprob(output.top_ids[i]);
  }

 private:
  LORIKEET_INLINE Floats scores(int at) const { return load(scores_ + at); }
  LORIKEET_INLINE Floats masses(int at) const { return load(masses_ + at); }

  // Whether each of the kLanes tokens from `at` on is in the set. Those past its end are not.
  static LORIKEET_INLINE Ints members(Span<uint8_t> set, int at) {
    auto byte = [&](int index) { return index < set.size ? int32_t{set[index]} : 0; };
    int32_t bits = (byte(at / 8) | byte(at / 8 + 1) << 8) >> at % 8;
    return (((Ints{} + bits) >> lane_numbers()) & 1) != 0;
  }

  float max_score() const {
    Floats max = splat(-kInfinity);
    for (int i = 0; i < width_; i += kLanes) max = maximum(load(scores_ + i), max);
    return max_of(max);
  }

  int first_with(float max) const {
    int token = 0;
    while (token + kSampleRun < width_) {
      Floats run_max = splat(-kInfinity);
      for (int i = 0; i < kSampleRun; i += kLanes) run_max = maximum(load(scores_ + token + i), run_max);
      if (max_of(run_max) == max) break;
      token += kSampleRun;
    }
    while (token + 1 < vocab_ && scores_[token] != max) token++;
    return token;
  }

  template <class Term>
  LORIKEET_INLINE float run_total(int first, const Term& term) const {
    Floats sum{};
    for (int i = first; i < lesser(first + kSampleRun, width_); i += kLanes) sum += term(i);
    return sum_of(sum);
  }

  template <class Term>
  LORIKEET_INLINE double total(const Term& term) const {
    double sum = 0;
    for (int first = 0; first < width_; first += kSampleRun) sum += run_total(first, term);
    return sum;
  }

  double total_mass() const {
    return total([&](int at) { return masses(at); });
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

  // Applies the biases, the mask and the penalties, and returns whether there were any.
  bool edit(const SamplingMetadata& params) {
    for (int i = 0; i < params.biased_ids.size; i++) scores_[params.biased_ids[i]] += params.biases[i];
    for (int i = 0; params.mask.data && i < width_; i += kLanes) {
      store(scores_ + i, members(params.mask, i) ? scores(i) : splat(-kInfinity));
    }
    penalize(params);
    return params.biased_ids.size > 0 || params.mask.data || params.history.size > 0;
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

  // The highest cut-off in [lowest, highest] at which the total of term(at, cut-off) is `enough`. Bisecting
  // the bits finds it exactly in at most 32 passes, and nothing is sorted. No term is negative or grows with
  // the cut-off. So a run that has the same total at both bounds has it between them too, and isn't read
  // again.
  template <class Term, class Enough>
  LORIKEET_INLINE float highest_cutoff(float lowest, float highest, const Term& term,
                                       const Enough& enough) const {
    int runs = ceil_div(width_, kSampleRun);
    float *at_low = masses_ + width_, *at_high = at_low + runs, *at_middle = at_high + runs;
    for (int run = 0; run < runs; run++) at_low[run] = kInfinity, at_high[run] = 0;
    auto value = [](int64_t rank) { return __builtin_bit_cast(float, ordered(rank)); };
    int64_t low = ordered(__builtin_bit_cast(int32_t, lowest)),
            high = ordered(__builtin_bit_cast(int32_t, highest));
    while (low < high) {
      int64_t middle = high - (high - low) / 2;
      float cutoff = value(middle), *found = at_middle;
      double sum = 0;
      for (int run = 0; run < runs; run++) {
        sum += found[run] = at_low[run] == at_high[run]
                                ? at_low[run]
                                : run_total(run * kSampleRun, [&](int at) { return term(at, cutoff); });
      }
      if (enough(sum)) {
        low = middle, at_middle = at_low, at_low = found;
      } else {
        high = middle - 1, at_middle = at_high, at_high = found;
      }
    }
    return value(low);
  }

  // Scales the scores so that the best is 0, and sets each mass to e^score. Only the top k are kept.
  void weigh(float best, float temperature, int top_k) {
    float lowest = -__FLT_MAX__;
    if (top_k > 0) {
      auto is_kept = [&](int at, float cutoff) { return scores(at) >= cutoff ? splat(1) : Floats{}; };
      lowest = highest_cutoff(lowest, best, is_kept, [&](double count) { return count >= top_k; });
    }
    for (int i = 0; i < width_; i += kLanes) {
      Floats scaled = scores(i) >= lowest ? (scores(i) - best) / temperature : splat(-kInfinity);
      store(scores_ + i, scaled);
      store(masses_ + i, exp(scaled));
    }
  }

  // Drops the tokens whose key is below the cut-off.
  template <class Key>
  LORIKEET_INLINE void keep_from(float cutoff, const Key& key) {
    for (int i = 0; i < width_; i += kLanes) {
      Ints kept = key(i) >= cutoff;
      store(scores_ + i, kept ? scores(i) : splat(-kInfinity));
      store(masses_ + i, kept ? masses(i) : Floats{});
    }
  }

  // Keeps the tokens with the highest keys in [lowest, highest], until they have this share of the mass.
  template <class Key>
  LORIKEET_INLINE void keep_share(float share, float lowest, float highest, const Key& key) {
    double wanted = share * total_mass();
    auto kept_mass = [&](int at, float cutoff) { return key(at) >= cutoff ? masses(at) : Floats{}; };
    auto enough = [&](double kept) { return kept >= wanted && kept > 0; };
    keep_from(highest_cutoff(lowest, highest, kept_mass, enough), key);
  }

  // Applies min-p, top-p and typical-p. Min-p and top-k commute, so top-k may have come first.
  void truncate(const SamplingMetadata& params) {
    auto mass = [&](int at) { return masses(at); };
    if (params.min_p > 0) keep_from(params.min_p, mass);
    if (params.top_p < 1) keep_share(params.top_p, __FLT_MIN__, 1, mass);
    if (params.typical_p < 1) {
      // A token's surprise differs from the entropy by as much as its score does from the mean score.
      auto weighted = [&](int at) { return masses(at) > 0 ? masses(at) * scores(at) : Floats{}; };
      float mean = total(weighted) / total_mass();
      keep_share(params.typical_p, -__FLT_MAX__, 0,
                 [&](int at) { return -maximum(scores(at) - mean, mean - scores(at)); });
    }
  }

  void watermark(const SamplingMetadata& params) {
    for (int i = 0; i < width_; i += kLanes) {
      store(scores_ + i, members(params.green_list, i) ? scores(i) + params.green_bias : scores(i));
    }
    weigh(max_score(), 1, 0);
  }

  // Walks the kept tokens in the order of their ids, until their mass passes the draw.
  int draw(double share) const {
    double remaining = share * total_mass();
    for (int first = 0; first < width_; first += kSampleRun) {
      float mass = run_total(first, [&](int at) { return masses(at); });
      if (remaining >= mass) {
        remaining -= mass;
        continue;
      }
      int last_kept = first;
      for (int token = first; token < lesser(first + kSampleRun, vocab_) && remaining >= 0; token++) {
        if (masses_[token] == 0) continue;
        last_kept = token;
        remaining -= masses_[token];
      }
      return last_kept;
    }
    return first_with(max_score());  // the draw was within rounding of 1
  }

  const float* logits_;
  int vocab_, width_;
  float *scores_, *masses_;
  int32_t* counts_;  // in the place of the masses, which are needed only later
};

}  // namespace lorikeet::LORIKEET_ISA
