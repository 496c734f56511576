/* The least that a Cortex-M4F needs before the C library starts. A board's own start-up code does this too. */
#include <stdint.h>

extern void _start(void);

static void reset(void)
{
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* switch the floating-point unit on */
    __asm__ volatile("dsb\n\tisb");
    _start();
}

/* What the processor reads at address 0: the top of its stack, and where to begin. */
__attribute__((section(".vectors"), used)) static const struct {
    uintptr_t stack;
    void (*begin)(void);
} vectors = {0x20010000, reset};
