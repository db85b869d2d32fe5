// Hides AVX-512, VNNI and AMX from a program and its children, so that its libraries choose their AVX2 kernels:
//
//   cc -O2 -shared -fPIC avx2_only.c -o avx2_only.so && LD_PRELOAD=$PWD/avx2_only.so COMMAND
//
// Linux can make CPUID raise SIGSEGV in one process, where /proc/cpuinfo lists cpuid_fault. The handler answers in its
// place. The caches and the clock stay those of the real processor.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

// The bits of leaf 7 to clear, from Intel's manual.
static const unsigned HIDDEN_IN_EBX = 0xdc230000, HIDDEN_IN_ECX = 0x00005842, HIDDEN_IN_EDX = 0x03c0010c;
static const unsigned CPUID_OPCODE = 0xa20f, CPUID_LENGTH = 2;

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != CPUID_OPCODE) {
        signal(number, SIG_DFL);  // a real fault, which now comes again
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], eax, ebx, ecx, edx;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) {
        ebx &= ~HIDDEN_IN_EBX;
        ecx &= ~HIDDEN_IN_ECX;
        edx &= ~HIDDEN_IN_EDX;
    } else if (leaf == 7) {
        eax = ebx = ecx = edx = 0;
    }
    registers[REG_RAX] = eax;
    registers[REG_RBX] = ebx;
    registers[REG_RCX] = ecx;
    registers[REG_RDX] = edx;
    registers[REG_RIP] += CPUID_LENGTH;
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || allow_cpuid(0)) {
        perror("avx2_only: this machine cannot trap CPUID");
        exit(2);
    }
}
