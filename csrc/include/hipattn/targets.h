// Internal. The one table of AMD targets, from which the compiler's macros, the host's lookup, the emulator
// and the build are derived. A target without a row takes the scalar path.
//
// Rows name exact targets: gfx1250, for one, defines __GFX12__ but lacks gfx1201's WMMA.
// VGPRs are those of one lane of a SIMD, which its wavefronts divide.
// A target with a count of compute units is emulated with that count, tested, and in the ISA report. The
// count is a typical GPU's, as HIP reports it: on RDNA, that is of workgroup processors.
#pragma once

// build_support/targets.py reads these rows too.
// clang-format off
#define HIPATTN_FOR_EACH_TARGET(ROW)                            \
  /*  target   family    VGPRs compute units */                 \
  ROW(gfx90a,  cdna2,    512,  110)  /* one GCD of an MI250X */ \
  ROW(gfx942,  cdna3,    512,  304)  /* MI300X */               \
  ROW(gfx950,  cdna4,    512,  256)  /* MI355X */               \
  ROW(gfx1030, scalar32, 1024, 40)   /* RX 6900 XT */           \
  ROW(gfx1100, rdna3,    1536, 48)   /* RX 7900 XTX */          \
  ROW(gfx1101, rdna3,    1536, 0)                               \
  ROW(gfx1102, rdna3,    1024, 0)                               \
  ROW(gfx1103, rdna3,    1024, 0)                               \
  ROW(gfx1150, rdna3,    1024, 0)                               \
  ROW(gfx1151, rdna3,    1536, 20)   /* Radeon 8060S */         \
  ROW(gfx1152, rdna3,    1024, 0)                               \
  ROW(gfx1153, rdna3,    1024, 0)                               \
  ROW(gfx1200, rdna4,    1536, 0)                               \
  ROW(gfx1201, rdna4,    1536, 32)   /* RX 9070 XT */
// clang-format on
