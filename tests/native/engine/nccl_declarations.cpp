// Compiles only if transport/nccl_api.h agrees with NCCL's own header.
#include <nccl.h>

#include <cstddef>
#include <type_traits>

#include "transport/nccl_api.h"

namespace ours = horosign::nccl;

// NCCL's name for one of our types.
template <typename T>
struct Theirs {
  using Type = T;
};
template <typename T>
using TheirType = typename Theirs<T>::Type;

template <typename T>
struct Theirs<T*> {
  using Type = TheirType<T>*;
};

#define SAME_TYPE(our_type, their_type)                    \
  static_assert(sizeof(our_type) == sizeof(their_type));   \
  static_assert(alignof(our_type) == alignof(their_type)); \
  template <>                                              \
  struct Theirs<our_type> {                                \
    using Type = their_type;                               \
  }

SAME_TYPE(ours::Result, ncclResult_t);
SAME_TYPE(ours::RedOp, ncclRedOp_t);
SAME_TYPE(ours::DataType, ncclDataType_t);
SAME_TYPE(ours::UniqueId, ncclUniqueId);
SAME_TYPE(ours::Comm, ncclComm_t);
static_assert(std::is_same_v<decltype(ours::UniqueId::internal), decltype(ncclUniqueId::internal)>);

// Our Config is the start of NCCL's, with no padding where that has a field.
template <>
struct Theirs<ours::Config> {
  using Type = ncclConfig_t;
};
constexpr ours::Config kOurConfig;
constexpr ncclConfig_t kTheirConfig = NCCL_CONFIG_INITIALIZER;
static_assert(kOurConfig.size == sizeof(ours::Config) &&
              sizeof(ours::Config) == offsetof(ncclConfig_t, splitShare));
static_assert(kOurConfig.version == NCCL_VERSION(2, 17, 0));

#define SAME_FIELD(name)                                                                      \
  static_assert(std::is_same_v<decltype(ours::Config::name), decltype(ncclConfig_t::name)> && \
                offsetof(ours::Config, name) == offsetof(ncclConfig_t, name))
#define SAME_DEFAULT(name) static_assert(kOurConfig.name == kTheirConfig.name)

// Our stream is a plain pointer, so that no header of CUDA's is needed.
static_assert(std::is_pointer_v<cudaStream_t> && std::is_same_v<ours::CudaStream, void*>);

template <typename Our, typename Their>
constexpr bool kSameParameter = std::is_same_v<TheirType<Our>, Their> ||
                                (std::is_same_v<Our, void*> && std::is_same_v<Their, cudaStream_t>);

template <typename OurResult, typename... Our, typename TheirResult, typename... Their>
constexpr bool same_signature(OurResult (*)(Our...), TheirResult (*)(Their...)) {
  return std::is_same_v<TheirType<OurResult>, TheirResult> && (kSameParameter<Our, Their> && ...);
}

#define SAME_FUNCTION(name) static_assert(same_signature(ours::Api{}.name, &nccl##name))
#define SAME_CONSTANT(name)                                                                 \
  static_assert(std::is_same_v<TheirType<decltype(ours::k##name)>, decltype(nccl##name)> && \
                static_cast<long>(ours::k##name) == static_cast<long>(nccl##name))

// test_native_engine.py writes a line for each function, constant and field that it finds.
#include "declared.inc"
