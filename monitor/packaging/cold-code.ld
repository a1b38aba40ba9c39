/* Puts together the code that a daemon runs only for TLS, for a panic, or never. The kernel maps code
   in runs of 16 pages, so among the rest it would all be resident. A pattern that is missing here,
   or matches too much, costs only memory. */
SECTIONS {
  .text.cold : {
    *(.text.*rustls* .text.*webpki* .text.*aws_lc_rs* .text.*bcrypt* .text.*blowfish*)
    *(.text.*4http3tls* .text.*http..tls*)
    *(.text.*saphyr* .text.*granit_parser* .text.*annotate_snippets*)
    *(.text.*gimli* .text.*addr2line* .text.*rustc_demangle* .text.*miniz_oxide*)
    *(.text.*ratatui* .text.*crossterm* .text.*kasuari* .text.*comfy_table*)
    *(.text.*clap_complete* .text.*clap_mangen* .text.*help_template*)
    *(.text.*3cli3top* .text.*cli..top* .text.*3cli*3run17h*)
  }
} INSERT AFTER .text;
