"""The loop form as text: LLVM IR or C."""
