/*
 * The C front end of the b* commands: the ordinary request and reply, without Python's start-up time.
 *
 * It connects to a daemon that is running, sends the call, prints the output, reads the files that the daemon asks for
 * and exits. For anything else it hands over: it becomes the Python client, which has the only implementation of every
 * hard case. Once the call is sent, that client inherits the connection and a record of what has been done, so nothing
 * is sent, read or printed twice.
 *
 * wire.py describes the protocol, command.py is the specification of this file, and handover.py reads the record.
 * No system call fails with EINTR here, because the only signal handler never returns.
 */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#define _FILE_OFFSET_BITS 64

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#define PROTOCOL_VERSION "1"
#define PYTHON_CLIENT "xce-client"
#define SITE_FOLDER "/etc/xce"
#define SITE_FILE SITE_FOLDER "/server"

/* Like sprintf into an array. False if the text does not fit. */
#define FORMAT(array, ...) ((size_t)snprintf(array, sizeof array, __VA_ARGS__) < sizeof array)

enum { HEADER = 5, MAX_FRAME = 32 << 20 };
enum { FAILED = 255, INTERRUPTED = 130 };

/* The kinds of frame. */
enum { CALL = 'C', ANSWER = 'A', NOT_EXECUTABLE = 'N', ERROR = '!' };          /* to the daemon */
enum { OUT = 'o', ERR = 'e', READ = 'r', EXIT = 'x' };                         /* from the daemon */
enum { IDENTITY = '1', WRITTEN = '2', UNHANDLED = '3', BLOCKED_SIGINT = '4' }; /* only in the record */

struct frame {
    char kind;
    const char *payload;
    size_t size;
};

static const char *command;
static char **arguments; /* those after the command's name */
static int argument_count;

static int connection = -1;
static int record = -1; /* a file in memory, of frames */
static bool has_called;

/* All that the daemon has sent. A longer reply is handed over: beside it, Python's start-up time no longer counts. */
static char reply[1 << 20];
static size_t received, handled;

/* Writing */

static _Noreturn void fail(const char *what)
{
    dprintf(STDERR_FILENO, "%s: %s: %s%s\n", command, what, strerror(errno),
            has_called ? ". See with bjobs whether the request took effect" : "");
    _exit(FAILED);
}

/* Returns the number of bytes written, which is less than `size` after an error. */
static size_t write_all(int fd, const char *data, size_t size)
{
    size_t done = 0;
    for (ssize_t count; done < size && (count = write(fd, data + done, size - done)) > 0;)
        done += (size_t)count;
    return done;
}

/* The header and the payload go in one system call, so that the daemon wakes once. */
static bool write_frame(int fd, struct frame frame)
{
    char header[HEADER] = {frame.kind};
    uint32_t size = htonl((uint32_t)frame.size);
    memcpy(header + 1, &size, sizeof size);

    size_t done = 0;
    while (done < HEADER) {
        struct iovec parts[] = {{header + done, HEADER - done}, {(char *)frame.payload, frame.size}};
        ssize_t count = writev(fd, parts, 2);
        if (count <= 0)
            return false;
        done += (size_t)count;
    }
    done -= HEADER;
    return write_all(fd, frame.payload + done, frame.size - done) == frame.size - done;
}

static struct frame text_frame(char kind, const char *text)
{
    return (struct frame){kind, text, strlen(text)};
}

static void add_to_record(struct frame frame)
{
    if (!write_frame(record, frame))
        fail("Cannot keep the request in memory");
}

/* A failure shows as a lost connection, after any last frames from the daemon. */
static void send_frame(struct frame frame)
{
    add_to_record(frame);
    if (!write_frame(connection, frame))
        shutdown(connection, SHUT_WR);
}

/* Handing over */

/* Ctrl-C would end a Python that is still starting with a traceback. It unblocks the signal when it is ready. */
static void block_sigint(void)
{
    sigset_t sigint, before;
    sigemptyset(&sigint);
    sigaddset(&sigint, SIGINT);
    sigprocmask(SIG_BLOCK, &sigint, &before);
    if (!sigismember(&before, SIGINT))
        add_to_record(text_frame(BLOCKED_SIGINT, ""));
}

/* Become `xce-client RECORD,CONNECTION COMMAND ARGUMENT...`, with "-" for the descriptors if nothing has been sent. */
static _Noreturn void hand_over(void)
{
    char descriptors[32] = "-";
    if (has_called) {
        add_to_record((struct frame){UNHANDLED, reply + handled, received - handled});
        block_sigint();
        fcntl(record, F_SETFD, 0);
        fcntl(connection, F_SETFD, 0);
        snprintf(descriptors, sizeof descriptors, "%d,%d", record, connection);
    }

    char **argv = calloc((size_t)argument_count + 4, sizeof *argv);
    if (!argv)
        fail("Cannot run " PYTHON_CLIENT);
    argv[0] = PYTHON_CLIENT;
    argv[1] = descriptors;
    argv[2] = (char *)command;
    memcpy(argv + 3, arguments, (size_t)argument_count * sizeof *argv);

    /* It is installed beside this program, wherever a link to this program lies. A copy must look on PATH. */
    char path[PATH_MAX + sizeof PYTHON_CLIENT] = "";
    char *slash = readlink("/proc/self/exe", path, PATH_MAX) > 0 ? strrchr(path, '/') : NULL;
    if (slash) {
        memcpy(slash + 1, PYTHON_CLIENT, sizeof PYTHON_CLIENT);
        execv(path, argv);
    }
    if (!slash || errno == ENOENT)
        execvp(PYTHON_CLIENT, argv);
    fail("Cannot run " PYTHON_CLIENT ", which must be beside this command or on PATH");
}

/* Connecting. Every function here hands over unless all is as usual. */

/* A variable of the environment, or NULL if it is unset or empty. */
static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* The shared cluster's socket, or NULL if commands go to a private cluster. */
static const char *site_socket(void)
{
    static char path[PATH_MAX];
    if (variable("XCE_SERVER") || variable("XCE_HOME"))
        return variable("XCE_SERVER");

    int fd = open(SITE_FILE, O_RDONLY | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT)
        return NULL;
    ssize_t size = fd < 0 ? -1 : read(fd, path, sizeof path - 1);
    if (size <= 0 || path[0] != '/')
        hand_over();
    close(fd);

    size_t end = strcspn(path, " \t\n\v\f\r");
    if (end + (path[end] == '\n') != (size_t)size) /* more than one path and a newline */
        hand_over();
    path[end] = '\0';
    return path;
}

/* The folder of the user's own cluster. */
static const char *private_home(void)
{
    static char path[PATH_MAX];
    const char *named = variable("XCE_HOME"), *state = variable("XDG_STATE_HOME"), *home = variable("HOME");
    struct utsname host;
    uname(&host);

    bool is_known;
    if (named)
        is_known = FORMAT(path, "%s", named);
    else if (state && state[0] == '/')
        is_known = FORMAT(path, "%s/xce/%s", state, host.nodename);
    else
        is_known = home && FORMAT(path, "%s/.local/state/xce/%s", home, host.nodename);

    /* Python expands "~", and unlike the kernel it removes ".." before it follows links. */
    if (!is_known || path[0] != '/' || strstr(path, "/.."))
        hand_over();
    return path;
}

static void connect_to(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int target = -1;
    if (!FORMAT(address.sun_path, "%s", path)) {
        if ((target = open(path, O_PATH | O_CLOEXEC)) < 0)
            hand_over();
        snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", target);
    }
    connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0 || connect(connection, (struct sockaddr *)&address, sizeof address) != 0)
        hand_over();
    if (target >= 0)
        close(target);
}

/* Record what tells this cluster from a later one in the same folder, which a retry must not reach. */
static void record_identity(const char *home)
{
    char path[PATH_MAX], identity[80];
    struct stat folder, lock;
    if (!FORMAT(path, "%s/daemon.lock", home) || stat(home, &folder) != 0 || stat(path, &lock) != 0)
        hand_over();
    snprintf(identity, sizeof identity, "%ju %jd %ld", (uintmax_t)folder.st_ino, (intmax_t)lock.st_mtim.tv_sec,
             (long)lock.st_mtim.tv_nsec);
    add_to_record(text_frame(IDENTITY, identity));
}

static void connect_private(void)
{
    /* A site may ban private clusters, or have bsub warn of them. */
    if (strcmp(command, "bsub") == 0 && access(SITE_FOLDER, F_OK) == 0)
        hand_over();

    const char *home = private_home();
    char path[PATH_MAX];
    if (!FORMAT(path, "%s/daemon.sock", home))
        hand_over();
    connect_to(path);

    /* A call carries the whole environment, which must not reach a daemon that another user has put here. */
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid())
        hand_over();
    record_identity(home);
}

/* The request and the reply */

/* The caller frees the payload. */
static struct frame make_call(void)
{
    char cwd[PATH_MAX], *payload;
    size_t size;
    uint64_t random;
    struct timespec now;
    FILE *call = open_memstream(&payload, &size);
    if (!call || !getcwd(cwd, sizeof cwd) || getrandom(&random, sizeof random, 0) != sizeof random)
        hand_over();
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t nanoseconds = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    mode_t mask = umask(0);
    umask(mask);

    fprintf(call, "%s%c", PROTOCOL_VERSION, 0);
    fprintf(call, "%s%c", command, 0);
    fprintf(call, "%" PRIx64 "%016" PRIx64 "%c", nanoseconds, random, 0); /* the submission key */
    fprintf(call, "%s%c", cwd, 0);
    fprintf(call, "%u%c", mask, 0);
    fprintf(call, "%dr%d%c", isatty(STDIN_FILENO), isatty(STDERR_FILENO), 0); /* "r": it can resume */
    fprintf(call, "%d%c", argument_count, 0);
    for (char **word = arguments; *word; word++)
        fprintf(call, "%s%c", *word, 0);
    for (char **entry = environ; *entry; entry++)
        fprintf(call, "%s%c", *entry, 0);
    if (ferror(call) || fclose(call) != 0 || !payload)
        hand_over();
    return (struct frame){CALL, payload, size};
}

/* Wait until `size` bytes have arrived that are not yet handled. */
static void receive(size_t size)
{
    while (received - handled < size) {
        ssize_t count = received < sizeof reply ? read(connection, reply + received, sizeof reply - received) : 0;
        if (count <= 0)
            hand_over();
        received += (size_t)count;
    }
}

static struct frame next_frame(void)
{
    uint32_t size;
    receive(HEADER);
    memcpy(&size, reply + handled + 1, sizeof size);
    size = ntohl(size);
    if (size > sizeof reply)
        hand_over();
    receive(HEADER + size);
    return (struct frame){reply[handled], reply + handled + HEADER, size};
}

/* The number, up to `most`, with which a payload starts. `digits` gets its length. */
static size_t leading_number(struct frame frame, size_t most, size_t *digits)
{
    size_t number = 0, at = 0;
    for (; at < frame.size && frame.payload[at] >= '0' && frame.payload[at] <= '9' && number <= most; at++)
        number = number * 10 + (size_t)(frame.payload[at] - '0');
    if (at == 0 || number > most)
        hand_over();
    *digits = at;
    return number;
}

static void print(struct frame frame)
{
    size_t written = write_all(frame.kind == OUT ? STDOUT_FILENO : STDERR_FILENO, frame.payload, frame.size);
    if (written < frame.size) { /* a closed pipe, a full disk, or a stream that does not block */
        char number[32];
        snprintf(number, sizeof number, "%zu", written);
        add_to_record(text_frame(WRITTEN, number));
        hand_over();
    }
    add_to_record(frame);
}

static struct frame read_up_to(int fd, char *buffer, size_t limit)
{
    size_t size = 0;
    for (ssize_t count; size < limit && (count = read(fd, buffer + size, limit - size)) != 0;) {
        if (count > 0)
            size += (size_t)count;
        else if (errno != EAGAIN || poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1) < 0)
            return text_frame(ERROR, strerror(errno));
    }
    return (struct frame){ANSWER, buffer, size};
}

static struct frame read_file(const char *path, char *buffer, size_t limit)
{
    struct stat status;
    if (stat(path, &status) != 0)
        return text_frame(ERROR, strerror(errno));
    if (!S_ISREG(status.st_mode))
        return text_frame(ERROR, "Not a regular file");
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return text_frame(ERROR, strerror(errno));
    struct frame answer = read_up_to(fd, buffer, limit);
    close(fd);
    if (answer.kind == ANSWER && access(path, X_OK) != 0)
        answer.kind = NOT_EXECUTABLE;
    return answer;
}

/* Answer "LIMIT" with standard input, and "LIMIT PATH" with that file. */
static void answer_read(struct frame request)
{
    static bool has_read_input; /* if it is asked for again, Python repeats the answer from the record */
    size_t digits, limit = leading_number(request, MAX_FRAME, &digits);
    bool is_input = digits == request.size;
    char *text = strndup(request.payload, request.size), *buffer = malloc(limit + 1);
    if (!text || !buffer || strlen(text) != request.size || (is_input ? has_read_input : text[digits] != ' '))
        hand_over();

    add_to_record(request);
    send_frame(is_input ? read_up_to(STDIN_FILENO, buffer, limit) : read_file(text + digits + 1, buffer, limit));
    has_read_input |= is_input;
    free(text);
    free(buffer);
}

static int exit_code(struct frame frame)
{
    size_t digits, code = leading_number(frame, 255, &digits);
    if (digits != frame.size)
        hand_over();
    return (int)code;
}

static int serve_reply(void)
{
    for (;;) {
        struct frame frame = next_frame();
        switch (frame.kind) {
        case OUT:
        case ERR:
            print(frame);
            break;
        case READ:
            answer_read(frame);
            break;
        case EXIT:
            return exit_code(frame);
        default:
            hand_over();
        }
        handled += HEADER + frame.size;
    }
}

/* Starting */

static void on_sigint(int number)
{
    (void)number;
    _exit(INTERRUPTED);
}

/* As Python does: a failed write is an error and no signal, and an ignored SIGINT stays ignored. */
static void set_up_signals(void)
{
    struct sigaction sigint;
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (sigaction(SIGINT, NULL, &sigint) == 0 && sigint.sa_handler != SIG_IGN)
        signal(SIGINT, on_sigint);
}

/* Make sure, before anything is sent, that a later hand-over will have its record. */
static void open_record(void)
{
    struct rlimit file_size; /* `ulimit -f` holds for files in memory too */
    if (getrlimit(RLIMIT_FSIZE, &file_size) != 0 || file_size.rlim_cur < 4 * (rlim_t)MAX_FRAME)
        hand_over();
    record = memfd_create(PYTHON_CLIENT, MFD_CLOEXEC);
    if (record <= STDERR_FILENO) /* it failed, or took the place of a closed standard stream */
        hand_over();
}

/* The build gives each command a `main` that calls this with its name, so that links and copies may have any other. */
int run_command(const char *name, int argc, char **argv)
{
    command = name;
    arguments = argv + (argc > 0);
    argument_count = argc - (argc > 0);
    set_up_signals();
    open_record();

    struct frame call = make_call();
    const char *site = site_socket();
    if (site)
        connect_to(site);
    else
        connect_private();
    send_frame(call);
    has_called = true;
    free((char *)call.payload);
    return serve_reply();
}
