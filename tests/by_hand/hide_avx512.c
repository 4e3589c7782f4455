/* Makes a process see a processor that has AVX2 and no more, so that every library in a benchmark is held to it.
 *
 *     cc -O2 -shared -fPIC tests/by_hand/hide_avx512.c -o hide_avx512.so
 *     LD_PRELOAD=$PWD/hide_avx512.so jz bench ...
 *
 * Environment variables cannot do this: OpenVINO's matrix library obeys none. Linux can turn each CPUID instruction
 * into a fault, on processors that list cpuid_fault. The handler below then answers in the processor's place.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static const unsigned char CPUID_INSTRUCTION[] = {0x0f, 0xa2};
static const unsigned EXTENDED_FEATURES = 7;

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer_cpuid(int number, siginfo_t *information, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (memcmp((void *)registers[REG_RIP], CPUID_INSTRUCTION, sizeof CPUID_INSTRUCTION) != 0) {
        signal(number, SIG_DFL); /* a real fault, which happens again and ends the process */
        return;
    }
    unsigned leaf = registers[REG_RAX];
    unsigned subleaf = registers[REG_RCX];
    unsigned a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == EXTENDED_FEATURES && subleaf == 0) {
        b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
        c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG | bit_AVX512VPOPCNTDQ);
        d &= ~(bit_AVX512VP2INTERSECT | bit_AVX512FP16 | bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8);
    }
    if (leaf == EXTENDED_FEATURES && subleaf == 1) {
        a &= ~(bit_AVXVNNI | bit_AVX512BF16);
    }
    registers[REG_RAX] = a;
    registers[REG_RBX] = b;
    registers[REG_RCX] = c;
    registers[REG_RDX] = d;
    registers[REG_RIP] += sizeof CPUID_INSTRUCTION;
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    if (allow_cpuid(0) != 0) {
        perror("This processor cannot make CPUID fault");
        exit(1);
    }
}
