//! The `sandbox` command.

#[global_allocator]
static ALLOCATOR: sandbox_runner::HugePageAllocator = sandbox_runner::HugePageAllocator;

fn main() -> std::process::ExitCode {
    sandbox::cli::main()
}
