#pragma once

#include <memory>

#include "device/driver.hpp"
#include "device/vendor_library.hpp"

namespace ferry {

inline constexpr VendorLibrary::Identity kCudaLibrary{
    "libcuda.so.1", "install NVIDIA's driver, or in a container pass the GPU through",
    "cuDeviceGetCount", "CUDA_VISIBLE_DEVICES"};
inline constexpr VendorLibrary::Identity kAscendLibrary{
    "libascendcl.so",
    "install CANN and source its set_env.sh, or use `tensorferry run --emulate-npu N`",
    "aclrtGetDeviceCount", "ASCEND_RT_VISIBLE_DEVICES"};

std::unique_ptr<Driver> make_cuda_driver(const VendorLibrary& library);
std::unique_ptr<Driver> make_ascend_driver(const VendorLibrary& library);

}  // namespace ferry
