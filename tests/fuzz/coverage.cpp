// Gives libFuzzer the coverage of code built by GCC, whose hook it does not know.

#include <cstdint>

namespace {

constexpr uintptr_t kCounters = 1 << 16;

// libFuzzer finds this section by its name.
[[gnu::used, gnu::section("__libfuzzer_extra_counters")]] uint8_t counters[kCounters];

}  // namespace

extern "C" {

// Reached, not counted: how often a polling thread passes a place says nothing of the input.
void __sanitizer_cov_trace_pc() {
  auto place = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  counters[(place ^ place >> 16) % kCounters] = 1;
}

void __sanitizer_cov_trace_cmpf(float, float) {}
void __sanitizer_cov_trace_cmpd(double, double) {}
}
