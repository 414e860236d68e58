// Package protocol defines what a node and the cloud say to each other: the
// frames, their encoding and their limits. docs/protocol.md has the byte layout.
//
// A node joins once over HTTPS, then dials one WebSocket with its certificate.
// Every conversation on that link is a stream, which the node opens by sending
// one of the frames in the left column below under a fresh number, and closes with
// Cancel. Frames keep their order within a stream; streams are interleaved.
// The cloud may answer Refusal at any point, and then says no more on that stream.
//
//	Subscribe  [Resource] {[Snapshot [Want] [Offer Accept] Chunk...] Commit} change... Live change...
//	Confirm    Confirmed
//	Review     Verdict
//	Hold       Verdict...
//	Certify    Certificate
//	Trust      Roots
//	Request    Response Body...     (the node returns Credit as it reads)
//	Channel    Turn, and then Turn for each Turn of the node's
//	Discover   Documents
//
// After a Request with More, or one whose Response has status 101, the node sends Body too,
// and the cloud returns Credit for that.
//
// A Resume opens many streams at once, and is itself on none that is open.
//
// A change is Put, Patch, Remove or Progress. Unsynced may come at any point
// before Live. NoticeStream is always open: it has ClusterState, Signer,
// Documents and Renewal from the cloud, and Message and Receipt in both directions.
package protocol

import (
	"strings"
	"time"
)

const (
	// Subprotocol names this version of the protocol in the WebSocket handshake.
	Subprotocol = "metarelay.v1"
	// LinkPath is where a node with a certificate opens its WebSocket.
	LinkPath = "/link"
	// InstanceHeader gives that request a random text that is the same for as long as the node's process runs.
	InstanceHeader = "Metarelay-Instance"
	// FeaturesHeader lists, in that request and in its answer, what each side can do beyond the first release, with commas between.
	FeaturesHeader = "Metarelay-Features"
	// FeatureTunnels says that the cloud takes a Request with Upgrade, with More, and with any header.
	FeatureTunnels = "tunnels"
	// FeatureChannels says that the cloud takes a Channel.
	FeatureChannels = "channels"
	// FeatureResume says that the cloud takes a Resume.
	FeatureResume = "resume"
	// FeatureRepeats says that the node takes a frame once for several streams.
	FeatureRepeats = "repeats"
	// UnableHeader says why the cloud cannot serve, if it cannot. It is on the 426 that an admitted node gets without a WebSocket.
	UnableHeader = "Metarelay-Unable"
	// JoinPath is where a node trades a join token, or a certificate that it holds, for one of the relay's.
	JoinPath = "/v1/join"
	// JoinCheckPath takes the same request and says whether it would be admitted. The first release has none.
	JoinCheckPath = "/v1/join/check"
	// ServerName is the name in the cloud's certificate, whatever address it is reached by.
	ServerName = "metarelay-cloud"
)

const (
	// MaxObject bounds an object's JSON. The apiserver takes 3 MiB, which escaping can make six times larger.
	MaxObject = 24 << 20
	// MaxDownstream bounds a frame from the cloud, compressed or not.
	MaxDownstream = 32 << 20
	// MaxUpstream bounds a frame from a node, compressed or not.
	MaxUpstream = 8 << 20
	// MaxStreams bounds the open streams of one link.
	MaxStreams = 8192
	// BodyWindow is how many bytes of a response the cloud may send ahead of the node's Credit.
	BodyWindow = 256 << 10
	// NarrowWindow takes its place for a node that has many responses on their way, and is the least that any window is.
	NarrowWindow = 8 << 10

	// HeartbeatInterval is the longest that either side stays silent.
	HeartbeatInterval = 12 * time.Second
	// SilenceLimit is the silence after which either side gives the link up.
	SilenceLimit = 27 * time.Second
)

// NoticeStream carries what either side says unasked. A node numbers its streams above it.
const NoticeStream = 1

// Forwarded says whether a request header, in canonical form, travels to the apiserver
// through any cloud. One with FeatureTunnels passes on all but those that a proxy must not.
func Forwarded(header string) bool {
	switch header {
	case "Accept", "Audit-Id", "Content-Encoding", "Content-Type", "If-Modified-Since", "If-None-Match", "User-Agent":
		return true
	}
	return strings.HasPrefix(header, "Impersonate-")
}

// AggregatedDiscovery is the content type of a Document in the aggregated form.
const AggregatedDiscovery = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"

// KeysPath is the Document with the keys that sign service-account tokens.
const KeysPath = "/openid/v1/jwks"
