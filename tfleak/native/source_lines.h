/* Finds the line of the user's code that a thread is running, and the holder that stands for
 * that line and its callers. To do so it tells the user's files from libraries', and numbers
 * them. */
#ifndef TFLEAK_SOURCE_LINES_H
#define TFLEAK_SOURCE_LINES_H

#include <stdbool.h>

#include "python_frames.h"

enum { LIBRARY_FILE, TENSORFLOW_FILE, IMPORT_MACHINERY }; /* any higher number is the user's */

enum { PATH_SIZE = 1024 };

/* Writes a file's name in at most PATH_SIZE bytes. */
void encode_utf8(struct text text, char *out);

/* Returns one of the constants above for a library's file, or else a number of the file's own. */
int file_number(struct text name);
void files_reset(void);

/* Declares that paths with this prefix are the user's, or are not, whatever they look like.
 * Later rules win. */
EXPORT void tfleak_classify_files(const char *start, bool users);
/* Declares that a file, or a folder whose path ends with a slash, is an installed package's,
 * though it is not in site-packages. The rules above still win. */
EXPORT void tfleak_add_installed(const char *path);
EXPORT const char *tfleak_file_name(int number);

enum { MAX_STACK_DEPTH = 400 };

/* Returns the holder for the innermost of the user's lines. That is IMPORTS while a library is
 * being imported, and NO_HOLDER if none of the frames is the user's. */
int line_holder(const void *frame);
/* Does the same, but returns NO_HOLDER unless one of the user's frames comes before `outer`. */
int line_holder_since(const void *frame, const void *outer);
void lines_reset(void);
int code_file(const void *code); /* as file_number does */
bool frame_is_users(const void *frame);
/* Returns whether TensorFlow or Keras runs in this frame. A thread with no frame counts as
 * theirs. */
bool frame_is_tensorflows(const void *frame);

#endif
