package identity

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"

	certutil "k8s.io/client-go/util/cert"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Credential is what a node joins with: a token, or else a certificate that it holds for another purpose.
type Credential struct {
	// Pin is that of the cloud's CA.
	Pin         string
	Token       string
	Certificate *tls.Certificate
}

// Sources are the settings that credentials come from.
type Sources struct {
	Token, TokenFile string
	// KeyFile is empty if CertFile has the key too.
	CertFile, KeyFile, Pin string
}

// Credentials returns those to try, in order, and fails if there is none. It reads the files anew each time, so that a change needs no restart.
func (s Sources) Credentials() (all []Credential, err error) {
	var problems []error
	if s.Token != "" || s.TokenFile != "" {
		token, err := s.readToken()
		if err == nil {
			all = append(all, Credential{Pin: token.CA, Token: token.Text()})
		}
		problems = append(problems, err)
	}
	if s.CertFile != "" {
		pair, err := s.readCertificate()
		if err == nil {
			all = append(all, Credential{Pin: s.Pin, Certificate: &pair})
		}
		problems = append(problems, err)
	}
	switch {
	case all != nil:
		return all, nil
	case problems == nil:
		return nil, errors.New("pass --token or --token-file, with a token from `metarelay-cloud token create`, or --join-cert-file")
	}
	return nil, errors.Join(problems...)
}

func (s Sources) readToken() (protocol.JoinToken, error) {
	if s.TokenFile == "" {
		return protocol.ParseJoinToken(s.Token)
	}
	text, err := command.ReadSmallFile(s.TokenFile)
	if err != nil {
		return protocol.JoinToken{}, fmt.Errorf("--token-file: %w", err)
	}
	return protocol.ParseJoinToken(string(text))
}

func (s Sources) readCertificate() (tls.Certificate, error) {
	chain, err := command.ReadSmallFile(s.CertFile)
	if err != nil {
		return tls.Certificate{}, fmt.Errorf("--join-cert-file: %w", err)
	}
	key, err := command.ReadSmallFile(cmp.Or(s.KeyFile, s.CertFile))
	if err != nil {
		return tls.Certificate{}, fmt.Errorf("--join-key-file: %w", err)
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return pair, fmt.Errorf("--join-cert-file and --join-key-file are no certificate and its key, as PEM: %w", err)
	}
	return pair, nil
}

// NodeName is for a node without --node-name. That is the name in its certificate, or, when that has gone, the one that it joined under.
func (s Sources) NodeName(dir *datadir.Dir) (string, error) {
	name, err := nameInFile(s.CertFile)
	if err == nil {
		return name, nil
	}
	if joined := Peek(dir); joined != nil {
		return joined.Name, nil
	}
	return "", fmt.Errorf("--join-cert-file, which gives the node its name: %w", err)
}

func nameInFile(file string) (string, error) {
	text, err := command.ReadSmallFile(file)
	if err != nil {
		return "", err
	}
	chain, err := certutil.ParseCertsPEM(text)
	if err != nil {
		return "", fmt.Errorf("%s: %w", file, err)
	}
	return protocol.NodeNameIn(chain[0])
}

// Joined is what is public of a node's identity, and so never encrypted.
type Joined struct {
	Name string
	// Pin is that of the cloud's CA.
	Pin string
}

// Peek returns nil unless the node has a certificate that can be read.
func Peek(dir *datadir.Dir) *Joined {
	text, _ := dir.Read(certFile) // Load tells why
	chain, err := certutil.ParseCertsPEM(text)
	if err != nil || len(chain) != 2 {
		return nil
	}
	return &Joined{Name: chain[0].Subject.CommonName, Pin: protocol.Pin(chain[1])}
}
