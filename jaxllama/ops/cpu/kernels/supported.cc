// Asks the processor which variants it can run.

#include "kernels.h"

namespace jaxllama {

#if defined(__x86_64__)
const bool kIsAmd = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#endif

const std::vector<NamedVariant>& SupportedVariants() {
  static const auto supported = [] {
    std::vector<NamedVariant> list;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    const bool has_avx2 = HAS("avx2") && HAS("fma");
    const bool has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") &&
                            HAS("avx512vl");
    const bool has_vnni = has_avx512 && HAS("avx512vnni");
    if (has_vnni && HAS("avx512bf16")) list.push_back({"avx512_bf16", &avx512_bf16::kVariant});
    if (has_vnni) list.push_back({"avx512_vnni", &avx512_vnni::kVariant});
    if (has_avx512) list.push_back({"avx512", &avx512::kVariant});
    if (has_avx2) list.push_back({"avx2", &avx2::kVariant});
#endif
    list.push_back({"portable", &portable::kVariant});
    return list;
  }();
  return supported;
}

const Variant& Find(std::string_view name) {
  for (const NamedVariant& entry : SupportedVariants()) {
    if (name == entry.name) return *entry.variant;
  }
  return portable::kVariant;
}

}  // namespace jaxllama
