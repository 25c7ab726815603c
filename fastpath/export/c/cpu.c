/* Whether this CPU has the instructions that the kernels may use. This file itself uses none.
 * The names are LLVM's. Extensions that a compiler never uses unasked are not listed. */

#include "program.h"

#include <stdio.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the system must save for a thread, as bits of XCR0. */
enum { YMM = 0x6, ZMM = 0xe6, APX = 0x80000 };

static const struct extension {
    const char *name;
    unsigned leaf, subleaf, holder, bit, saved;
} extensions[] = {
    {"sse3", 1, 0, ECX, 0, 0},
    {"pclmul", 1, 0, ECX, 1, 0},
    {"ssse3", 1, 0, ECX, 9, 0},
    {"fma", 1, 0, ECX, 12, YMM},
    {"cx16", 1, 0, ECX, 13, 0},
    {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},
    {"movbe", 1, 0, ECX, 22, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"avx", 1, 0, ECX, 28, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},
    {"bmi", 7, 0, EBX, 3, 0},
    {"avx2", 7, 0, EBX, 5, YMM},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512ifma", 7, 0, EBX, 21, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},
    {"avx512vbmi2", 7, 0, ECX, 6, ZMM},
    {"gfni", 7, 0, ECX, 8, 0},
    {"avx512vnni", 7, 0, ECX, 11, ZMM},
    {"avx512bitalg", 7, 0, ECX, 12, ZMM},
    {"avx512vpopcntdq", 7, 0, ECX, 14, ZMM},
    {"avx512fp16", 7, 0, EDX, 23, ZMM},
    {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avx512bf16", 7, 1, EAX, 5, ZMM},
    {"avxifma", 7, 1, EAX, 23, YMM},
    {"avxvnniint8", 7, 1, EDX, 4, YMM},
    {"avxneconvert", 7, 1, EDX, 5, YMM},
    {"avxvnniint16", 7, 1, EDX, 10, YMM},
    {"egpr", 7, 1, EDX, 21, APX},
    {"sahf", 0x80000001, 0, ECX, 0, 0},
    {"lzcnt", 0x80000001, 0, ECX, 5, 0},
    {"sse4a", 0x80000001, 0, ECX, 6, 0},
    {"xop", 0x80000001, 0, ECX, 11, YMM},
    {"fma4", 0x80000001, 0, ECX, 16, YMM},
    {"tbm", 0x80000001, 0, ECX, 21, 0},
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned holder, unsigned bit) {
    unsigned found[4];
    return __get_cpuid_count(leaf, subleaf, found, found + 1, found + 2, found + 3) &&
           found[holder] >> bit & 1;
}

static bool is_present(const struct extension *extension) {
    unsigned saved = 0, high;
    if (cpuid_bit(1, 0, ECX, 27)) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    return cpuid_bit(extension->leaf, extension->subleaf, extension->holder, extension->bit) &&
           (saved & extension->saved) == extension->saved;
}

#else
#include <sys/auxv.h>

static const struct extension {
    const char *name;
    unsigned holder, bit;
} extensions[] = {
    {"fp-armv8", AT_HWCAP, 0},  {"neon", AT_HWCAP, 1},     {"lse", AT_HWCAP, 8},
    {"fullfp16", AT_HWCAP, 10}, {"rdm", AT_HWCAP, 12},     {"rcpc", AT_HWCAP, 15},
    {"sha3", AT_HWCAP, 17},     {"dotprod", AT_HWCAP, 20}, {"sve", AT_HWCAP, 22},
    {"sve2", AT_HWCAP2, 1},     {"i8mm", AT_HWCAP2, 13},   {"bf16", AT_HWCAP2, 14},
};

static bool is_present(const struct extension *extension) {
    return getauxval(extension->holder) >> extension->bit & 1;
}
#endif

truefold_status check_cpu(void) {
    for (size_t at = 0; at < sizeof extensions / sizeof *extensions; at++) {
        char listed[32];
        snprintf(listed, sizeof listed, ",%s,", extensions[at].name);
        if (strstr(program.extensions, listed) && !is_present(&extensions[at]))
            return fail(TRUEFOLD_BAD_CPU,
                        "this CPU lacks %s, which the model was compiled for. Export it with --cpu",
                        extensions[at].name);
    }
    return TRUEFOLD_OK;
}
