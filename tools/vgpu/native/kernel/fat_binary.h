// The fat binaries that nvcc puts into a program: each holds a module's PTX and machine code for several GPUs.
#pragma once

namespace vgpu {

// The newest uncompressed PTX that a GPU of this compute capability can run, or null.
const char *ptx_in_fat_binary(const void *wrapper, int capability);

}  // namespace vgpu
