# What a compiler sees of a file: its text without comments, and with one space for any run of them.
function(read_code file result)
  file(READ ${file} text)
  string(REGEX REPLACE "(^|[ \n])//[^\n]*" "" text "${text}")
  string(REGEX REPLACE "[ \n]+" " " text " ${text} ")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()
