// The ABI as a C program uses and misuses it. `abi FIXTURES MODEL` writes its files to the current folder.
// The model is the one that the example `dates` trains.

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rillgraph.h>

#define OK(call) expect(RG_OK, "", call, __LINE__)
#define FAILS(status, words, call) expect(status, words, call, __LINE__)
#define REFUSED(words, call) FAILS(RG_INVALID_ARGUMENT, words, call)

enum { PIXELS = 784 };

static float images[2 * PIXELS], labels[] = {3, 7};

static void expect(RgStatus wanted, const char *words, RgStatus status, int line) {
    if (status != wanted || !strstr(rg_last_error(), words)) {
        fprintf(stderr, "line %d: status %d: %s\n", line, status, rg_last_error());
        exit(EXIT_FAILURE);
    }
}

static void write_file(const char *path, const void *bytes, size_t len) {
    FILE *file = fopen(path, "wb");
    assert(file && fwrite(bytes, 1, len, file) == len && fclose(file) == 0);
}

static RgStatus from_bytes(const char *path, size_t cut, const RgTraining *training, RgNetwork **out) {
    static uint8_t bytes[1 << 20];
    FILE *file = fopen(path, "rb");
    size_t len = fread(bytes, 1, sizeof bytes, file);
    assert(feof(file) && fclose(file) == 0);
    return rg_network_from_bytes(bytes, len - cut, training, out);
}

static RgNetwork *mnist(uint64_t seed, const RgTraining *training) {
    RgNetwork *network;
    OK(rg_network_mnist(seed, training, &network));
    OK(rg_network_set_threads(network, 1));
    return network;
}

static float loss_of(RgNetwork *network) {
    float loss;
    OK(rg_network_evaluate(network, 2, images, 2 * PIXELS, labels, 2, &loss, NULL));
    return loss;
}

static RgWeights *weights_of(const RgNetwork *network) {
    RgWeights *list;
    OK(rg_weights_new(network, &list));
    OK(rg_network_get_weights(network, list));
    return list;
}

static void a_step_follows_the_gradient(void) {
    RgNetwork *network = mnist(0, &(RgTraining){"cross-entropy", NULL, "sgd", 0.01});
    RgTensor feeds[] = {
        {"images", RG_F32, 2, (size_t[]){2, PIXELS}, images, sizeof images, 0, NULL},
        {"label", RG_I64, 1, (size_t[]){2}, (int64_t[]){3, 7}, 16, 0, NULL},
    };
    RgTensors *results;
    OK(rg_network_run(network, RG_EVALUATE, feeds, 2, (const char *[]){"loss", "output.b@GRAD"}, 2, &results));
    const RgTensor *gradient = &results->tensors[1];
    assert(results->count == 2 && gradient->dtype == RG_F32 && gradient->shape[0] == 10 && gradient->bytes == 40);

    RgWeights *before = weights_of(network);
    float loss, accuracy;
    OK(rg_network_train(network, 2, images, 2 * PIXELS, labels, 2, &loss));
    RgWeights *after = weights_of(network);
    assert(loss == *(const float *)results->tensors[0].data && loss_of(network) < loss);
    assert(after->count == 4 && strcmp(after->weights[2].name, "output.b") == 0);
    for (size_t at = 0; at < 10; at++) {
        float step = before->weights[2].data[at] - after->weights[2].data[at];
        assert(fabs(step - 0.01 * ((const float *)gradient->data)[at]) < 1e-7);
    }
    for (int step = 0; step < 10; step++) OK(rg_network_train(network, 2, images, 2 * PIXELS, labels, 2, NULL));
    OK(rg_network_evaluate(network, 2, images, 2 * PIXELS, labels, 2, NULL, &accuracy));
    assert(accuracy == 1);
    rg_tensors_free(results), rg_weights_free(before), rg_weights_free(after), rg_network_free(network);
}

static void misuse_changes_nothing(void) {
    RgNetwork *network = mnist(0, NULL), *none = NULL;
    RgTensors *results = NULL;
    float before = loss_of(network), loss = -1;
    REFUSED("`network` is null", rg_network_train(NULL, 2, images, 2 * PIXELS, labels, 2, &loss));
    REFUSED("`inputs` is null", rg_network_train(network, 2, NULL, 2 * PIXELS, labels, 2, &loss));
    REFUSED("no batch of 2", rg_network_train(network, 2, images, PIXELS, labels, 2, &loss));
    REFUSED("no batch of", rg_network_train(network, SIZE_MAX, images, PIXELS, labels, 2, &loss));
    REFUSED("cannot have", rg_network_train(network, 2, images, SIZE_MAX, labels, 2, &loss));
    REFUSED("empty", rg_network_train(network, 0, NULL, 0, NULL, 0, &loss));
    REFUSED("cannot hold 0.5", rg_network_train(network, 2, images, 2 * PIXELS, (float[]){0.5, 1}, 2, &loss));
    FAILS(RG_RUN_FAILED, "10", rg_network_train(network, 2, images, 2 * PIXELS, (float[]){10, 1}, 2, &loss));
    REFUSED("thread count", rg_network_set_threads(network, 0));

    RgTensor feed = {"images", RG_F32, 2, (size_t[]){2, PIXELS}, images, sizeof images, 0, NULL};
    const char *logits[] = {"logits"};
    REFUSED("no RgMode", rg_network_run(network, 7, &feed, 1, logits, 1, &results));
    REFUSED("`out` is null", rg_network_run(network, RG_EVALUATE, &feed, 1, logits, 1, NULL));
    REFUSED("did you mean", rg_network_run(network, RG_EVALUATE, &feed, 1, (const char *[]){"logit"}, 1, &results));
    REFUSED("not fed", rg_network_run(network, RG_TRAIN, &feed, 1, logits, 1, &results));
    feed.bytes--;
    REFUSED("bytes", rg_network_run(network, RG_EVALUATE, &feed, 1, logits, 1, &results));
    feed.dtype = 99;
    REFUSED("no RgDtype", rg_network_run(network, RG_EVALUATE, &feed, 1, logits, 1, &results));

    REFUSED("optimizer must be", rg_network_mnist(0, &(RgTraining){"mse", NULL, "adm", 1}, &none));
    REFUSED("above zero", rg_network_mnist(0, &(RgTraining){"mse", NULL, "adam", 0}, &none));
    REFUSED("takes no output", rg_network_mnist(0, &(RgTraining){"logits", "logits", NULL, 0}, &none));
    REFUSED("`loss` is null", rg_network_mnist(0, &(RgTraining){0}, &none));
    FAILS(RG_IO_ERROR, "missing.rill", rg_network_load("missing.rill", NULL, &none));
    FAILS(RG_BAD_FILE, "", rg_network_from_bytes((const uint8_t *)"nonsense", 8, NULL, &none));
    assert(loss == -1 && !results && !none && loss_of(network) == before);
    rg_network_free(network), rg_network_free(NULL), rg_tensors_free(NULL), rg_weights_free(NULL);
    rg_dataset_free(NULL), rg_string_free(NULL);
}

static void saved_networks_load(void) {
    RgNetwork *network = mnist(5, NULL), *again;
    RgTraining gradients = {"cross-entropy", NULL, NULL, 0};
    OK(rg_network_train(network, 2, images, 2 * PIXELS, labels, 2, NULL));
    const char *paths[] = {"saved.rill", "saved.onnx"};
    for (int format = 0; format < 4; format++) {
        const char *path = paths[format % 2];
        OK(rg_network_save(network, path));
        OK(format < 2 ? rg_network_load(path, &gradients, &again) : from_bytes(path, 0, &gradients, &again));
        OK(rg_network_set_threads(again, 1));
        assert(loss_of(again) == loss_of(network));
        REFUSED("no optimizer", rg_network_train(again, 2, images, 2 * PIXELS, labels, 2, NULL));
        rg_network_free(again);
    }
    FAILS(RG_BAD_FILE, "cut", from_bytes(paths[0], 1, NULL, &again));
    FAILS(RG_IO_ERROR, "", rg_network_save(network, "no/such/folder.rill"));
    char *text;
    OK(rg_network_print(network, &text));
    assert(strstr(text, "input images: f32[batch, 784]") && strstr(text, "hidden.w@GRAD"));
    rg_string_free(text), rg_network_free(network);
}

static void ragged_feeds(const char *fixtures) {
    char path[4096];
    RgNetwork *network;
    RgTensors *results;
    snprintf(path, sizeof path, "%s/saved/version-1.rill", fixtures);
    OK(rg_network_load(path, &(RgTraining){"loss", NULL, "adam", 0.01}, &network));
    OK(rg_network_set_threads(network, 1));
    RgLevel level = {3, (size_t[]){2, 0, 3}};
    RgTensor words = {"words", RG_I64, 1, (size_t[]){5}, (int64_t[]){1, 4, 0, 2, 3}, 40, 1, &level};
    OK(rg_network_run(network, RG_TRAIN, &words, 1, (const char *[]){"logits", "fc_0.w@GRAD"}, 2, &results));
    const RgTensor *logits = results->tensors;
    assert(logits->rank == 2 && logits->shape[0] == 5 && logits->depth == 1 && logits->levels->count == 3);
    assert(logits->levels->lengths[2] == 3 && results->tensors[1].depth == 0);
    rg_tensors_free(results);
    level.count = 2;
    REFUSED("feed 0", rg_network_run(network, RG_TRAIN, &words, 1, NULL, 0, &results));

    RgNetwork *other = mnist(0, NULL);
    RgWeights *list = weights_of(other);
    REFUSED("the list has 4 weights", rg_network_set_weights(network, list));
    REFUSED("the list has 4 weights", rg_network_get_weights(network, list));
    rg_weights_free(list), rg_network_free(other), rg_network_free(network);

    snprintf(path, sizeof path, "%s/pt2/mlp.pt2", fixtures);
    OK(from_bytes(path, 0, NULL, &network));
    REFUSED("no loss", rg_network_evaluate(network, 2, images, 2, labels, 2, NULL, NULL));
    rg_network_free(network);
}

static void averages(void) {
    float a[] = {1, 2}, b[] = {5, 10};
    size_t shape[] = {2};
    RgWeight weights[] = {{"w", 1, shape, a}, {"w", 1, shape, b}};
    RgWeights first = {1, &weights[0]}, second = {1, &weights[1]}, *both[] = {&first, &second};
    OK(rg_weights_average(&second, both, (double[]){3, 1}, 2));
    assert(a[0] == 1 && b[0] == 2 && b[1] == 4);
    OK(rg_weights_average(&first, both, NULL, 2));
    REFUSED("cannot be -1", rg_weights_average(&first, both, (double[]){2, -1}, 2));
    REFUSED("above zero", rg_weights_average(&first, both, NULL, 0));
    REFUSED("source 1", rg_weights_average(&first, (RgWeights *[]){&second, NULL}, NULL, 2));
    weights[1].shape = (size_t[]){1};
    REFUSED("source 1: weight 0 is `w` [1]", rg_weights_average(&first, both, NULL, 2));
    weights[1] = (RgWeight){"v", 1, shape, b};
    REFUSED("`v`", rg_weights_average(&first, both, NULL, 2));
    assert(a[0] == 1.5 && a[1] == 3);

    RgNetwork *one = mnist(1, NULL), *two = mnist(2, NULL);
    RgWeights *list = weights_of(one);
    assert(loss_of(one) != loss_of(two));
    OK(rg_network_set_weights(two, list));
    list->weights[0].data[0] = 100, list->weights[3].data = NULL;
    REFUSED("`data` is null", rg_network_set_weights(two, list));
    assert(loss_of(one) == loss_of(two));
    rg_weights_free(list), rg_network_free(one), rg_network_free(two);
}

static void precisions(void) {
    RgNetwork *trained = mnist(1, NULL), *served;
    float exact = loss_of(trained), loss;
    REFUSED("unknown precision", rg_network_set_precision(trained, "int7", NULL, 0, NULL));
    REFUSED("did you mean", rg_network_set_precision(trained, "bf16", (const char *[]){"hiden"}, 1, NULL));
    assert(loss_of(trained) == exact);
    OK(rg_network_save(trained, "wide.rill"));
    OK(rg_network_set_precision(trained, "bf16", NULL, 0, NULL));
    OK(rg_network_train(trained, 2, images, 2 * PIXELS, labels, 2, &loss));
    assert(loss > 0.99 * exact && loss < 1.01 * exact && loss_of(trained) < loss);

    char *summary;
    OK(rg_network_load("wide.rill", NULL, &served));
    OK(rg_network_set_threads(served, 1));
    OK(rg_network_set_precision(served, "int8", (const char *[]){"output"}, 1, &summary));
    assert(strstr(summary, "1 of 2") && strstr(summary, "output.w"));
    OK(rg_network_save(served, "narrow.rill"));
    rg_string_free(summary), rg_network_free(served);
    OK(rg_network_load("narrow.rill", &(RgTraining){"cross-entropy", NULL, "adam", 0.001}, &served));
    OK(rg_network_set_threads(served, 1));
    loss = loss_of(served);
    assert(loss != exact && loss > 0.99 * exact && loss < 1.01 * exact);
    rg_network_free(trained), rg_network_free(served);
}

static void partitions(void) {
    write_file("images.idx", "\0\0\10\3" "\0\0\0\5" "\0\0\0\1" "\0\0\0\2" "\0\377\1\377\2\377\3\377\4\377", 26);
    write_file("labels.idx", "\0\0\10\1" "\0\0\0\5" "\0\1\2\3\4", 13);
    write_file("short.idx", "\0\0\10\1" "\0\0\0\2" "\0\1", 10);
    RgDataset *data;
    FAILS(RG_BAD_FILE, "ends after 2", rg_dataset_load("images.idx", "short.idx", &data));
    OK(rg_dataset_load("images.idx", "labels.idx", &data));
    size_t count, pixels;
    OK(rg_dataset_size(data, &count, &pixels));
    assert(count == 5 && pixels == 2);

    float x[128], y[64];
    uint64_t random = 0;
    // A part, the total, and a bit for each label of the part.
    unsigned cases[][3] = {{0, 2, 007}, {1, 2, 030}, {4, 5, 020}, {9, 0, 037}};
    for (int index = 0; index < 4; index++) {
        unsigned seen = 0;
        OK(rg_dataset_sample(data, cases[index][0], cases[index][1], &random, 64, x, 128, y, 64));
        for (int at = 0; at < 64; at++) {
            assert(x[2 * at] == y[at] / 255 && x[2 * at + 1] == 1);
            seen |= 1u << (int)y[at];
        }
        assert(seen == cases[index][2]);
    }
    uint64_t before = random;
    REFUSED("no part 2 of 2", rg_dataset_sample(data, 2, 2, &random, 64, x, 128, y, 64));
    REFUSED("has none", rg_dataset_sample(data, 5, 6, &random, 64, x, 128, y, 64));
    REFUSED("not 64 labels", rg_dataset_sample(data, 0, 0, &random, 64, x, 128, y, 63));
    REFUSED("there are 5 images", rg_dataset_read(data, 4, 2, x, 4, y, 2));
    assert(before != 0 && random == before);
    rg_dataset_free(data);
}

// Gives one stream some bytes, and returns the likeliest next byte.
static char next_byte(RgStreamer *streamer, RgStream stream, const char *bytes) {
    size_t count = strlen(bytes), best = 0;
    RgTensor feed = {"previous", RG_U8, 1, &count, bytes, count, 1, &(RgLevel){1, &count}};
    RgTensors *results;
    OK(rg_streamer_run(streamer, &stream, 1, &feed, 1, RG_LAST_STEP, &results));
    const float *logits = results->tensors->data;
    assert(results->tensors->shape[0] == 1 && results->tensors->depth == 0);
    for (size_t at = 0; at < results->tensors->shape[1]; at++) best = logits[at] > logits[best] ? at : best;
    rg_tensors_free(results);
    return (char)best;
}

static void streams(const char *model) {
    RgNetwork *network;
    RgStreamer *streamer, *small;
    const char *logits[] = {"logits"};
    OK(rg_network_load(model, NULL, &network));
    FAILS(RG_UNSUPPORTED, "cannot stream `loss`", rg_streamer_new(network, (const char *[]){"loss"}, 1, NULL, &small));
    OK(rg_streamer_new(network, logits, 1, &(RgStreaming){.threads = 1, .max_length = 11}, &streamer));
    OK(rg_streamer_new(network, logits, 1, &(RgStreaming){.threads = 1, .cache_limit = 100, .cache_dtype = RG_F16}, &small));
    rg_network_free(network);

    size_t count = 13, length;
    RgTensor source = {"source", RG_U8, 1, &count, "March 5, 2021", count, 1, &(RgLevel){1, &count}};
    RgStream stream, fork;
    REFUSED("needs the input `source`", rg_stream_open(streamer, NULL, 0, &stream));
    FAILS(RG_OUT_OF_MEMORY, "of the 100 allowed", rg_stream_open(small, &source, 1, &stream));
    OK(rg_stream_open(streamer, &source, 1, &stream));
    char text[12] = "\n";
    for (int at = 0; at < 10; at++) text[at + 1] = next_byte(streamer, stream, &text[at]);
    assert(strcmp(text, "\n2021-03-05") == 0);

    OK(rg_stream_fork(streamer, stream, &fork));
    OK(rg_stream_rewind(streamer, fork, 3));
    assert(next_byte(streamer, fork, "21-0") == '3');
    OK(rg_stream_length(streamer, fork, &length));
    assert(length == 7);

    RgTensors *results;
    RgTensor feed = {"previous", RG_U8, 1, (size_t[]){3}, "5\n3", 3, 1, &(RgLevel){2, (size_t[]){2, 1}}};
    FAILS(RG_RUN_FAILED, "only 11 positions", rg_streamer_run(streamer, (RgStream[]){stream, fork}, 2, &feed, 1, 0, &results));
    REFUSED("listed twice", rg_streamer_run(streamer, (RgStream[]){fork, fork}, 2, &feed, 1, 0, &results));
    REFUSED("no RgSteps", rg_streamer_run(streamer, (RgStream[]){fork, stream}, 2, &feed, 1, 2, &results));
    OK(rg_streamer_run(streamer, (RgStream[]){fork, stream}, 2, &feed, 1, RG_ALL_STEPS, &results));
    assert(results->tensors->shape[0] == 3 && results->tensors->levels->lengths[0] == 2);
    rg_tensors_free(results);

    OK(rg_stream_close(streamer, fork));
    REFUSED("is closed", rg_stream_close(streamer, fork));
    REFUSED("is closed", rg_stream_rewind(streamer, fork, 0));
    REFUSED("not of this streamer", rg_stream_length(small, stream, &length));
    rg_streamer_free(streamer), rg_streamer_free(small);
}

int main(int argc, char **argv) {
    assert(argc == 3 && *rg_last_error() == 0);
    for (int at = 0; at < 2 * PIXELS; at++) images[at] = (at * at % 97) / 97.0f;
    a_step_follows_the_gradient();
    misuse_changes_nothing();
    saved_networks_load();
    ragged_feeds(argv[1]);
    streams(argv[2]);
    averages();
    precisions();
    partitions();
    puts(rg_version());
}
