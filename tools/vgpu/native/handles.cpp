#include "handles.h"

uintptr_t vgpu::last_handle = 0x1000;  // Above the values that name default streams.
