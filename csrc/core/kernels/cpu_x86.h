// What an x86 CPU and its operating system support.
#pragma once

namespace fastcollate {

struct X86Cpu {
  bool avx2 = false, avx512 = false;  // each with the extensions that its kernels may use
  bool skylake_server = false;        // or Cascade Lake or Cooper Lake, which have the same core
};

X86Cpu detect_x86_cpu();

}  // namespace fastcollate
