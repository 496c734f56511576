"""Writing a scheduled row program as LLVM IR. Nothing here needs LLVM itself."""
