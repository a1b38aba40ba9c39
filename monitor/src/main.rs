fn main() -> std::process::ExitCode {
    cgsteward::main()
}
