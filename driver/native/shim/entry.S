/* The stubs through which every CUDA call passes, on its way to a hook or to the driver. See calls.c.
 *
 * A stub does not know its function's signature. It leaves the argument registers alone, and copies more of the stack
 * than any function takes. It calls, and does not jump, since a thread that has not returned is still using the GPU. */
#include "entry.h"

#define COPIED 128 /* Bytes. The longest signature so far has half of that on the stack. */

/* Adds a stub, and its `struct entry` at the same index. */
.macro stub target, name
    .pushsection .data.entries, "aw"
1:  .quad \target, \name
    .popsection
#if defined(__x86_64__)
    endbr64
    lea 1b(%rip), %r11
    jmp enter
#else
    hint 34 /* bti c */
    adrp x17, 1b
    add x17, x17, :lo12:1b
    b enter
#endif
    .balign STUB_SIZE
.endm

/* A symbol with no hook has no target until its first call. */
.macro exports symbols:vararg
    .irp symbol, \symbols
    .pushsection .rodata
2:  .asciz "\symbol"
    .popsection
    .weak hook_\symbol
    .hidden hook_\symbol
    .globl \symbol
    .type \symbol, %function
\symbol:
    stub hook_\symbol, 2b
    .size \symbol, STUB_SIZE
    .endr
.endm

.macro label name
    .globl \name
    .hidden \name
\name:
.endm

    .section .data.entries, "aw"
    .balign 16
    label entries

    .text
    .balign STUB_SIZE
    .cfi_startproc
    label stubs
#include "entry_points.inc"
    .pushsection .data.entries, "aw"
    label spare_entries
    .popsection
    .rept SPARE_ENTRIES
    stub 0, 0
    .endr
    .cfi_endproc

    .type enter, %function
enter:
    .cfi_startproc
#if defined(__x86_64__)
/* r11 is the entry. rbx is the thread's `struct caller`, and r10 the target. */
    push %rbx
    .cfi_def_cfa_offset 16
    .cfi_offset rbx, -16
    sub $COPIED + 48, %rsp
    .cfi_def_cfa_offset COPIED + 64
    mov this_caller@gottpoff(%rip), %rbx
    mov %fs:(%rbx), %rbx
    mov (%r11), %r10
    test %rbx, %rbx
    jz .Lslowly
    test %r10, %r10
    jz .Lslowly
    incl (%rbx)
    cmpl $0, attention(%rip)
    jne .Lattend
.Lcall:
    .irp at, 0, 16, 32, 48, 64, 80, 96, 112
    movups COPIED + 64 + \at(%rsp), %xmm8
    movups %xmm8, \at(%rsp)
    .endr
    call *%r10
    decl (%rbx)
    .cfi_remember_state
    add $COPIED + 48, %rsp
    .cfi_def_cfa_offset 16
    pop %rbx
    .cfi_def_cfa_offset 8
    ret
    .cfi_restore_state
.Lattend:
    decl (%rbx)
.Lslowly:
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movups %xmm\n, 16 * \n(%rsp)
    .endr
    mov %rdi, COPIED(%rsp); mov %rsi, COPIED + 8(%rsp); mov %rdx, COPIED + 16(%rsp)
    mov %rcx, COPIED + 24(%rsp); mov %r8, COPIED + 32(%rsp); mov %r9, COPIED + 40(%rsp)
    mov %r11, %rdi
    mov COPIED + 56(%rsp), %rsi
    call admit_call
    mov %rax, %rbx
    mov %rdx, %r10
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movups 16 * \n(%rsp), %xmm\n
    .endr
    mov COPIED(%rsp), %rdi; mov COPIED + 8(%rsp), %rsi; mov COPIED + 16(%rsp), %rdx
    mov COPIED + 24(%rsp), %rcx; mov COPIED + 32(%rsp), %r8; mov COPIED + 40(%rsp), %r9
    jmp .Lcall
#else
/* x17 is the entry. x19 is the thread's `struct caller`, and x16 the target. */
#define FRAME (COPIED + 96)
    sub sp, sp, FRAME
    .cfi_def_cfa_offset FRAME
    stp x29, x30, [sp, FRAME - 32]
    str x19, [sp, FRAME - 16]
    .cfi_offset x29, -32
    .cfi_offset x30, -24
    .cfi_offset x19, -16
    add x29, sp, FRAME - 32
    mrs x9, tpidr_el0
    adrp x10, :gottprel:this_caller
    ldr x10, [x10, :gottprel_lo12:this_caller]
    ldr x19, [x9, x10]
    ldr x16, [x17]
    cbz x19, .Lslowly
    cbz x16, .Lslowly
    ldr w9, [x19]
    add w10, w9, 1
    stlr w10, [x19]
    adrp x10, attention
    add x10, x10, :lo12:attention
    ldar w10, [x10]
    cbnz w10, .Lattend
.Lcall:
    .irp at, 0, 32, 64, 96
    ldp q16, q17, [sp, FRAME + \at]
    stp q16, q17, [sp, \at]
    .endr
    blr x16
    ldr w9, [x19]
    sub w9, w9, 1
    stlr w9, [x19]
    .cfi_remember_state
    ldr x19, [sp, FRAME - 16]
    ldp x29, x30, [sp, FRAME - 32]
    add sp, sp, FRAME
    .cfi_def_cfa_offset 0
    .cfi_restore x19
    .cfi_restore x29
    .cfi_restore x30
    ret
    .cfi_restore_state
.Lattend:
    str w9, [x19]
.Lslowly:
    stp q0, q1, [sp]; stp q2, q3, [sp, 32]; stp q4, q5, [sp, 64]; stp q6, q7, [sp, 96]
    stp x0, x1, [sp, COPIED]; stp x2, x3, [sp, COPIED + 16]; stp x4, x5, [sp, COPIED + 32]; stp x6, x7, [sp, COPIED + 48]
    mov x0, x17
    mov x1, x30
    bl admit_call
    mov x19, x0
    mov x16, x1
    ldp q0, q1, [sp]; ldp q2, q3, [sp, 32]; ldp q4, q5, [sp, 64]; ldp q6, q7, [sp, 96]
    ldp x0, x1, [sp, COPIED]; ldp x2, x3, [sp, COPIED + 16]; ldp x4, x5, [sp, COPIED + 32]; ldp x6, x7, [sp, COPIED + 48]
    b .Lcall
#endif
    .cfi_endproc
    .size enter, . - enter

    .section .note.GNU-stack, "", %progbits
