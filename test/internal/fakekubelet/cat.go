package fakekubelet

import (
	"fmt"
	"io"
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
)

// ExitCode is what each command of Cat ends with.
const ExitCode = 7

// Cat speaks SPDY as a kubelet does. Each command, and each forwarded port, sends back what it gets.
func Cat() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := httpstream.Handshake(r, w, []string{"v4.channel.k8s.io", "portforward.k8s.io"}); err != nil {
			return // Handshake has answered
		}
		opened := make(chan httpstream.Stream, 16)
		conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, replied <-chan struct{}) error {
			go func() {
				<-replied
				opened <- stream
			}()
			return nil
		})
		if conn == nil {
			return
		}
		defer conn.Close()
		streams := map[string]httpstream.Stream{}
		for {
			select {
			case stream := <-opened:
				streams[stream.Headers().Get(corev1.StreamType)] = stream
			case <-conn.CloseChan():
				return
			}
			if strings.HasPrefix(r.URL.Path, "/portForward/") && len(streams) == 2 {
				forwardPort(streams)
				clear(streams)
			} else if len(streams) == 4 {
				runCommand(streams)
			}
		}
	})
}

func forwardPort(streams map[string]httpstream.Stream) {
	data := streams[corev1.StreamTypeData]
	_, _ = io.Copy(data, data)
	closeAll(streams)
}

func runCommand(streams map[string]httpstream.Stream) {
	_, _ = io.Copy(streams[corev1.StreamTypeStdout], streams[corev1.StreamTypeStdin])
	fmt.Fprintf(streams[corev1.StreamTypeError],
		`{"status":"Failure","reason":"NonZeroExitCode","details":{"causes":[{"reason":"ExitCode","message":"%d"}]}}`, ExitCode)
	closeAll(streams)
}

func closeAll(streams map[string]httpstream.Stream) {
	for _, stream := range streams {
		_ = stream.Close()
	}
}
